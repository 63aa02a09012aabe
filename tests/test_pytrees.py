"""Pytrees of inputs and targets give the results of the same numbers in one array."""

import collections
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import metajax
from metajax import Batch, InputError, PerTask, Task
from metajax.learners.reptile import join_support
from metajax.losses import compute_mean_loss
from tests.support import assert_trees_close, assert_trees_equal

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 24, 3)).astype(np.float32)
GROUPS = np.arange(24) % 4
WEIGHTS = RNG.normal(size=(3, 3)).astype(np.float32)


def split_columns(array):
    return {"a": array[:, 0], "b": (array[:, 1:],)}


def join_columns(tree):
    return jnp.concatenate([tree["a"][:, None], tree["b"][0]], 1)


@pytest.mark.core
@pytest.mark.slow
def test_regression_on_pytrees_trains_and_scores_as_on_arrays():
    def run_method(apply, inputs, targets):
        learner = metajax.maml(metajax.lift(apply, WEIGHTS), inner_lr=0.1)
        sampler = metajax.regression_tasks(inputs, targets, GROUPS, shots=3, queries=2)
        state = metajax.train(learner, sampler, optax.sgd(0.1), steps=3, progress=False)
        scores = metajax.evaluate(learner, state.params, state.state, sampler, episodes=6)
        return state.params, scores.values

    expected = run_method(lambda w, x: x @ w, X, Y)
    actual = run_method(
        lambda w, x: split_columns(join_columns(x) @ w), *map(split_columns, (X, Y))
    )
    assert_trees_close(actual, expected)


def test_episodes_of_a_mapping_or_tuple_select_the_rows_of_an_array():
    def sample_inputs(inputs):
        classes = metajax.Classes.from_arrays(inputs, GROUPS).subset([3, 1, 0]).packed()
        sampler = metajax.episodes(classes, ways=2, shots=2, queries=1, min_shots=1)
        return jax.jit(lambda sample: sample(KEY).query.inputs)(sampler)

    expected = sample_inputs(X)
    assert_trees_equal(sample_inputs(collections.UserDict(x=X.tolist())), {"x": expected})
    assert_trees_equal(sample_inputs((X, 2 * X)), (expected, 2 * expected))
    assert_trees_equal(sample_inputs(tuple(X)), expected)  # The rows, as from `zip(*pairs)`.
    with pytest.raises(InputError, match=r"inputs\['mask'\] with 24 rows"):
        sample_inputs({"ids": X, "mask": X[1:]})


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm()(x["rows"]) @ x["direction"]


class NnxModel(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(x["rows"]) @ x["direction"]


class EquinoxModel(eqx.Module):
    norm: eqx.nn.BatchNorm

    def __init__(self):
        self.norm = eqx.nn.BatchNorm(3, "batch", mode="batch")

    def __call__(self, x, state):
        rows, state = self.norm(x["rows"], state)
        return rows @ x["direction"], state


@pytest.mark.parametrize(
    "make_arguments",
    [lambda: [LinenModel()], lambda: [NnxModel()], eqx.nn.make_with_state(EquinoxModel)],
    ids=["linen", "nnx", "equinox"],
)
def test_mask_does_not_reach_a_per_task_vector_of_the_batch_length(make_arguments):
    network, mask = metajax.lift(*make_arguments()), np.array([True, True, False])
    inputs = {"rows": X[:3], "direction": PerTask(Y[0])}
    outputs, _ = jax.jit(
        lambda x, mask: network.apply(*network.init(KEY, x), x, mask=mask, train=True)
    )(inputs, mask)
    rows = X[:2] - X[:2].mean(0)
    np.testing.assert_allclose(outputs[:2], rows / np.sqrt(rows.var(0) + 1e-5) @ Y[0], atol=1e-4)


def test_loss_of_pytrees_pairs_each_example_with_its_own_targets():
    def compute_loss(outputs, targets):
        return targets["weight"] * (outputs - targets["y"]) ** 2 + targets["shift"].sum()

    targets = {"y": Y[:, 0], "weight": X[:, 1], "shift": PerTask(np.ones(24, np.float32))}
    value = compute_mean_loss(compute_loss, X[:, :1], Batch(X, targets, np.arange(24) < 20))
    np.testing.assert_allclose(value, np.mean((X[:, 1] * (X[:, 0] - Y[:, 0]) ** 2)[:20]) + 24, 1e-6)
    with (
        jax.numpy_rank_promotion("allow"),
        pytest.raises(InputError, match="each pair of examples"),
    ):
        compute_mean_loss(lambda x, y: x[:, :1] - y["y"], X, Batch(X, targets))


def test_model_can_return_a_scalar_beside_its_predictions():
    network = metajax.lift(lambda w, x: (x @ w, jnp.sum(w**2)), WEIGHTS)
    learner = metajax.maml(network, loss=lambda x, y: (x[0] - y) ** 2 + x[1], inner_steps=0)
    task = Task(Batch(X, Y), Batch(X, Y))
    scores = metajax.evaluate(learner, *learner.init(KEY, task), lambda key: task, episodes=2)
    assert scores.mean == pytest.approx(np.mean((X @ WEIGHTS - Y) ** 2) + np.sum(WEIGHTS**2), 1e-5)


def test_joined_support_predicts_on_pytrees():
    def predict(apply, inputs):
        learner = join_support(metajax.reptile(metajax.lift(apply, WEIGHTS), inner_steps=1))
        task = Task(Batch(inputs, Y), Batch(inputs, Y))
        return learner.predict(learner.adapt(*learner.init(KEY, task), KEY, task.support), inputs)

    actual = jax.jit(lambda: predict(lambda w, x: join_columns(x) @ w, split_columns(X)))()
    assert_trees_close(actual, jax.jit(lambda: predict(lambda w, x: x @ w, X))())


@pytest.mark.parametrize("build", [metajax.pretrain, functools.partial(metajax.protonet, ways=4)])
def test_concatenating_learners_refuse_unequal_per_task_values(build):
    learner = build(metajax.lift(lambda w, x: x["x"] @ w * x["scale"], WEIGHTS))
    targets = Y if build is metajax.pretrain else GROUPS
    task = Task(*(Batch({"x": X, "scale": scale}, targets) for scale in (1.0, 3.0)))
    compute_loss = lambda task: learner.objective(*learner.init(KEY, task), KEY, task, 0)[0]
    assert np.isnan(jax.jit(compute_loss)(task))
    with pytest.raises(InputError, match="equal per-task values"):
        jax.eval_shape(lambda: compute_loss(task))


def test_invalid_pytrees_are_named():
    network = metajax.lift(lambda w, x: x["x"] @ w, WEIGHTS)

    def train(learner, inputs, targets):
        sampler = lambda key: Task(Batch(inputs, targets), Batch(inputs, targets))
        metajax.train(learner, sampler, optax.sgd(0.1), steps=1, progress=False)

    with pytest.raises(InputError, match=r"'embedding': \(3,\).*PerTask"):
        train(metajax.maml(network), {"x": X, "embedding": X[0]}, Y)
    with pytest.raises(InputError, match="Give a `loss`"):
        train(metajax.maml(network), {"x": X}, {"y": Y, "weight": X})
    with pytest.raises(InputError, match="exactly one integer array"):
        train(metajax.protonet(network, 4), {"x": X}, {"label": GROUPS, "group": GROUPS})
    with pytest.raises(InputError, match="per-task value of the support is not finite"):
        train(
            metajax.maml(metajax.lift(lambda w, x: x["x"] @ w * x["scale"], WEIGHTS)),
            {"x": X, "scale": np.nan},
            Y,
        )
