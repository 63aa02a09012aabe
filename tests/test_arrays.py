"""Task samplers built from arrays."""

import jax
import numpy as np
import optax
import pytest

import metajax
from metajax import InputError
from tests.support import assert_trees_close


@pytest.mark.slow
def test_array_samplers_preserve_groups_targets_and_labels():
    groups = np.repeat(["p", "q", "r"], [4, 9, 5])[::-1]
    row_indices = np.arange(18)
    sampler = metajax.regression_tasks(
        row_indices[:, None] / 2, 3 * row_indices, groups, shots=3, queries=1
    )
    support, query = jax.jit(jax.vmap(sampler))(jax.random.split(jax.random.key(0), 200))
    sampled_rows = (2 * np.hstack([support.inputs, query.inputs])[..., 0]).astype(int)
    assert_trees_close(np.hstack([support.targets, query.targets]), 3.0 * sampled_rows)
    assert support.targets.dtype == np.float32
    assert all(len(set(task)) == 4 and len(set(groups[task])) == 1 for task in sampled_rows)
    assert set(sampled_rows.ravel()) == set(row_indices)
    learner = metajax.maml(metajax.lift(lambda w, x: x * w, 0.0), inner_lr=1e-3)
    assert_trees_close(
        metajax.train(learner, sampler, optax.adam(0.3), steps=200).params["body"], 6, 0.01
    )

    sampler = metajax.classification_tasks(row_indices[:, None], groups, ways=2, shots=2, queries=2)
    support, query = sampler(jax.random.key(0))
    group_label_pairs = {
        (groups[x[0]], int(y))
        for batch in (support, query)
        for x, y in zip(*batch[:2], strict=True)
    }
    assert len(group_label_pairs) == 2
    with pytest.raises(InputError, match="Row 2 of the targets is NaN"):
        metajax.regression_tasks(
            row_indices, np.where(row_indices == 2, np.nan, 0), groups, shots=1, queries=1
        )
