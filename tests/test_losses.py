"""Inner and outer losses, losses that differentiate the network, and structured metrics."""

import functools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from metajax import Batch, InputError, PerTask, Task
from tests.support import assert_trees_close, cast_to_float64, compute_finite_differences

KEY = jax.random.key(0)
LINE = metajax.lift(lambda weight, x: weight * x, jnp.zeros(()))
BATCH = Batch(jnp.ones(1), jnp.full(1, 2.0))
BUILDERS = {
    "maml": functools.partial(metajax.maml, inner_steps=1),
    "metasgd": functools.partial(metajax.metasgd, inner_steps=1),
    "maml++": functools.partial(metajax.maml_plus_plus, inner_steps=1),
    "reptile": functools.partial(metajax.reptile, inner_steps=1),
    "pretrain": functools.partial(metajax.pretrain, eval_inner_steps=1),
}


@metajax.network_loss
def compute_slope_error(model, batch):
    slopes = jax.vmap(jax.grad(lambda x: model(x[None]).sum()))(batch.inputs)
    return (slopes.reshape(len(slopes)) - batch.targets) ** 2


def adapt_and_predict(learner, support=BATCH):
    params, state = learner.init(KEY, Task(support, support))
    return learner.predict(learner.adapt(params, state, KEY, support), support.inputs)


@pytest.mark.parametrize("name", BUILDERS)
def test_inner_loss_drives_adaptation_and_loss_the_objective(name):
    absolute_error = lambda outputs, targets: abs(outputs - targets)
    learner = BUILDERS[name](
        LINE, loss=absolute_error, inner_loss=compute_slope_error, inner_lr=0.1
    )
    # The inner gradient at 0 is -4; that of the absolute error would be -1.
    assert jax.jit(lambda: adapt_and_predict(learner))() == pytest.approx(0.4)
    task = Task(BATCH, BATCH)
    value = jax.jit(lambda: learner.objective(*learner.init(KEY, task), KEY, task, 0)[0])()
    assert value == pytest.approx({"reptile": 0.4**2 / 2, "pretrain": 2}.get(name, 1.6))


def test_anil_adapts_only_the_head_under_a_network_loss():
    network = metajax.lift(lambda weight, x: weight * x, jnp.ones(()))
    learner = metajax.anil(network, 1, inner_loss=compute_slope_error, inner_lr=0.1)
    support = Batch(jnp.ones((1, 1)), BATCH.targets)
    assert adapt_and_predict(learner, support).item() == pytest.approx(0.4)  # No bias gradient.


@pytest.mark.parametrize("build", [metajax.metasgd, metajax.maml_plus_plus])
def test_inner_transform_clips_before_the_learned_rates(build):
    learner = build(LINE, inner_lr=0.25, inner_steps=2, inner_transform=optax.clip(1.0))
    assert adapt_and_predict(learner) == pytest.approx(0.5)
    task = Task(BATCH, BATCH)
    grads = jax.grad(lambda *xs: learner.objective(*xs, KEY, task, 10**9)[0])(
        *learner.init(KEY, task)
    )
    # The loss is (rate + rate - 2) ** 2; MAML++ gives the first step's loss a weight of 0.015.
    expected = -6 if build is metajax.metasgd else 0.985 * -6 + 0.015 * -3.5
    assert grads["rates"]["body"].sum() == pytest.approx(expected)


def test_reptile_trains_on_all_examples_of_a_padded_task_below_inner_batch():
    learner = metajax.reptile(LINE, inner_lr=0.5, inner_steps=1, inner_batch=3)
    batch = Batch(jnp.ones(4), jnp.array([1.0, jnp.nan, 5.0, jnp.nan]), jnp.arange(4) % 2 == 0)
    task = Task(batch, batch)
    value = jax.jit(lambda: learner.objective(*learner.init(KEY, task), KEY, task, 0)[0])()
    assert value == pytest.approx(3**2 / 2)  # One step reaches the mean target.


class NormalizedField(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(jnp.tanh(nn.BatchNorm()(nn.Dense(3, use_bias=False)(x))))


def compute_value_and_grad(loss, task):
    learner = metajax.maml(metajax.lift(NormalizedField()), loss=loss, inner_lr=0.1)
    return jax.jit(
        lambda: jax.value_and_grad(learner.objective, has_aux=True)(
            *learner.init(KEY, task), KEY, task, 0
        )
    )()


@pytest.mark.core
@pytest.mark.slow
def test_network_loss_on_single_examples_equals_output_loss_with_batch_norm_and_padding():
    @metajax.network_loss
    def compute_error(model, batch):
        outputs = jax.vmap(lambda x: model(x[None])[0, 0])(batch.inputs)
        return (outputs - batch.targets["y"] * batch.targets["scale"][0]) ** 2

    x, y = np.float32([[0.5], [-1], [2], [np.nan]]), np.float32([1, 0, 2, np.nan])
    padded = Batch(x, {"y": y / 2, "scale": PerTask(np.float32([2]))}, np.arange(4) < 3)
    expected = compute_value_and_grad(optax.squared_error, Task(*[Batch(x[:3], y[:3])] * 2))
    assert_trees_close(compute_value_and_grad(compute_error, Task(padded, padded)), expected, 1e-4)


@pytest.mark.slow
def test_meta_gradient_through_input_derivatives_matches_finite_differences():
    with jax.enable_x64():
        learner = metajax.maml(
            metajax.lift(NormalizedField()), loss=compute_slope_error, inner_lr=0.05, inner_steps=2
        )
        task = Task(*(Batch(x[:, None], jnp.cos(x)) for x in jax.random.normal(KEY, (2, 5))))
        params, state = cast_to_float64(learner.init(KEY, task))
        compute_objective = lambda params: learner.objective(params, state, KEY, task, 0)[0]
        expected = compute_finite_differences(compute_objective, params)
        assert_trees_close(jax.jit(jax.grad(compute_objective))(params), expected, 1e-5)


def test_invalid_network_losses_are_named():
    support = Batch(jnp.ones((3, 1)), jnp.ones(3))
    compute_error = lambda model, batch: (model(batch.inputs) - batch.targets) ** 2
    with (
        jax.numpy_rank_promotion("allow"),
        pytest.raises(InputError, match="each pair of examples"),
    ):
        adapt_and_predict(metajax.maml(LINE, loss=metajax.network_loss(compute_error)), support)
    with pytest.raises(InputError, match="network_loss"):
        adapt_and_predict(metajax.maml(LINE, loss=compute_error), support)
    with pytest.raises(InputError, match="network_loss"):
        metajax.protonet(LINE, 2, loss=compute_slope_error)


def test_default_metric_of_a_network_loss_is_that_loss():
    learner = metajax.maml(LINE, loss=compute_slope_error, inner_lr=0.25)
    task = Task(BATCH, BATCH)
    scores = metajax.evaluate(learner, *learner.init(KEY, task), lambda key: task, episodes=2)
    assert (scores.metric, scores.curve) == ("loss", [4.0, 1.0])


@pytest.mark.slow
def test_dict_and_vector_metrics_reach_the_log_and_the_result(tmp_path):
    def compute_errors(outputs, targets):
        return {"worst": abs(outputs - targets).max(1), "column": abs(outputs - targets)}

    maml = metajax.maml(LINE, inner_lr=0.5)

    def compute_objective(*args):
        loss, (state, _) = maml.objective(*args)
        return loss, (state, {"nested": {"vector": jnp.array([1.0, 2.0])}})

    batch = Batch(jnp.ones((2, 2)), jnp.array([[1.0, 5.0], [9.0, 9.0]]), jnp.array([True, False]))
    sampler = lambda key: Task(batch, batch)
    _, _, result = metajax.experiment(
        tmp_path, maml._replace(objective=compute_objective), sampler, optax.sgd(0.0),
        name="maml", test=sampler, steps=1, episodes=2, metric=compute_errors, progress=False,
    )  # fmt: skip
    curves = {name: entry["scores"] for name, entry in result["metrics"].items()}
    # One step moves the weight from 0 to 3.
    assert curves == {"worst": [5, 2], "column": [3, 2], "column/0": [1, 2], "column/1": [5, 2]}
    assert (result["metric"], result["scores"]) == ("worst", [5, 2])
    assert "worst 2.000 ± 0.000, column 2.000 ± 0.000 (" in result["summary"]
    record = json.loads(next(tmp_path.glob("*.jsonl")).read_text())
    assert (record["nested/vector/0"], record["nested/vector/1"]) == (1, 2)
