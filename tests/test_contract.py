"""Contract tests that every learner must pass."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from experiments.supervised import resolve_config
from metajax import Batch, Task, outer_loop
from metajax.registry.builders import build_learner, build_optimizer
from tests.support import (
    LEARNERS,
    WAYS,
    assert_trees_close,
    assert_trees_equal,
    build_learners,
    has_different_leaves,
    make_sampler,
)

KEY = jax.random.key(0)


def make_learner_param(learner_name):
    """Returns a marked test parameter. A learner's tests share a worker, which trains it once."""
    is_core = learner_name in ("maml", "protonet")
    suite_mark = pytest.mark.core if is_core else pytest.mark.slow
    return pytest.param(learner_name, marks=[pytest.mark.xdist_group(learner_name), suite_mark])


@pytest.fixture(params=[make_learner_param(learner_name) for learner_name in LEARNERS])
def learner_name(request):
    return request.param


def make_training_sampler(learner_name):
    return make_sampler(
        global_labels=learner_name.startswith("pretrain"),
        shots=4 if learner_name == "reptile" else 2,
    )


@functools.cache
def train_learner(learner_name):
    options = {"steps": 300, "meta_batch": 4, "progress": False}
    return jax.device_get(
        metajax.train(
            LEARNERS[learner_name], make_training_sampler(learner_name), optax.adam(0.02), **options
        )
    )


@functools.cache
def sample_task():
    return jax.device_get(jax.jit(lambda sample: sample(KEY))(make_sampler()))


def append_padding(batch):
    """Appends two masked rows with NaN inputs, one of them with an invalid label."""
    padding = Batch(
        np.full((2, 6), np.nan, np.float32), np.array([1, -7], np.int32), np.zeros(2, bool)
    )
    unpadded = batch._replace(mask=np.ones(len(batch.inputs), bool))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), unpadded, padding)


def test_training_improves_accuracy_and_evaluation_preserves_model(learner_name):
    model = train_learner(learner_name)[:2]
    expected_model = jax.tree.map(np.copy, model)
    evaluate_model = functools.partial(
        metajax.evaluate, LEARNERS[learner_name], *model, make_sampler(), episodes=200
    )
    transductive_scores = evaluate_model(transductive=True)
    inductive_scores = evaluate_model(curve=False)
    # The noise dimensions dominate the input distances, which give an accuracy of about 0.45.
    assert transductive_scores.mean > 0.7
    assert inductive_scores.mean > 0.7
    assert (transductive_scores.transductive, inductive_scores.transductive) == (True, False)
    assert_trees_equal(model, expected_model)
    if LEARNERS[learner_name].trace:
        assert transductive_scores.curve[0] == pytest.approx(1 / WAYS, abs=0.06)


def test_predictions_ignore_other_queries_and_padding(learner_name):
    learner = LEARNERS[learner_name]
    model = train_learner(learner_name)[:2]
    support, query = sample_task()

    @jax.jit
    def compute_predictions(support, query):
        adapted = learner.adapt(*model, KEY, support)
        per_example = jax.lax.map(
            lambda example: learner.predict(adapted, example[None])[0], query.inputs[:6]
        )
        transductive = learner.transduce(adapted, query.inputs, query.mask)[:6]
        return per_example, learner.predict(adapted, query.inputs)[:6], transductive

    per_example, batched, transductive = compute_predictions(support, query)
    assert_trees_close(per_example, batched, 1e-4)
    assert has_different_leaves(transductive, batched)
    padded = compute_predictions(append_padding(support), append_padding(query))
    if learner_name != "reptile":  # Padding changes its shuffled row indices; see test_methods.
        assert_trees_close(padded, (per_example, batched, transductive), 2e-3)


def test_objective_ignores_padding_and_depends_on_query_targets(learner_name):
    params, state = train_learner(learner_name)[:2]
    compute_value_and_grad = jax.jit(
        jax.value_and_grad(LEARNERS[learner_name].objective, has_aux=True)
    )
    evaluate_task = lambda variant: compute_value_and_grad(params, state, KEY, variant, 0)
    support, query = sample_task()
    expected = evaluate_task(sample_task())
    relabelled = evaluate_task(Task(support, query._replace(targets=np.roll(query.targets, 1))))
    assert has_different_leaves(expected[0][0], relabelled[0][0]) == (learner_name != "reptile")
    padded = evaluate_task(Task(append_padding(support), append_padding(query)))
    if learner_name == "reptile":
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(padded))
    else:
        assert_trees_close(padded, expected, 2e-3)


class NestedInputs(nn.Module):
    """Undoes `nest_batch` for a network of flat inputs."""

    network: nn.Module

    def setup(self):
        nn.share_scope(self, self.network)

    def __call__(self, x, mask=None, train=False):
        columns = jnp.concatenate([x["first"][:, None], *x["others"]], 1)
        return self.network(columns * x["scale"] + x["offset"][None], mask, train)


def nest_batch(batch):
    """Returns the same numbers as pytrees, with a per-task scalar and vector."""
    offset = np.array([0, 0, 0, 1, 1, 1], np.float32)
    x = (batch.inputs - offset[None]) / 2
    inputs = {"first": x[:, 0], "others": (x[:, 1:3], x[:, 3:])}
    inputs |= {"scale": np.float32(2), "offset": metajax.PerTask(offset)}
    return Batch(inputs, {"label": batch.targets, "unused": metajax.PerTask(offset)}, batch.mask)


def test_nested_inputs_and_frozen_leaves_equal_flat_arrays(learner_name):
    def lift_nested(module):
        return metajax.freeze(metajax.lift(NestedInputs(module)), lambda path: "scale" in path)

    def run_learner(learner, model, task):
        (support, query), (params, state) = task, model
        adapted = learner.adapt(*model, KEY, support)
        return (
            jax.grad(learner.objective, has_aux=True, allow_int=True)(params, state, KEY, task, 0),
            learner.predict(adapted, query.inputs)[:6],
            learner.transduce(adapted, query.inputs, query.mask)[:6],
        )

    def lift_flat(module):
        network = metajax.lift(module)

        def apply(params, *args, **mode):
            norm = params["norm"] | {"scale": jax.lax.stop_gradient(params["norm"]["scale"])}
            return network.apply(params | {"norm": norm}, *args, **mode)

        return network._replace(apply=apply)

    @functools.partial(jax.jit, static_argnums=0)
    def compute_results(learner, task):
        (grads, (_, metrics)), *outputs = run_learner(learner, learner.init(KEY, task), task)
        weight_grads = grads.get("weights", grads)
        return weight_grads["body"]["Dense_0"], weight_grads["head"], metrics, outputs

    task = Task(*map(append_padding, sample_task()))
    expected = compute_results(build_learners(lift_flat)[learner_name], task)
    actual = compute_results(
        build_learners(lift_nested)[learner_name], Task(*map(nest_batch, task))
    )
    assert has_different_leaves(expected[:2], jax.tree.map(np.zeros_like, expected[:2]))
    assert_trees_close(actual, expected, 2e-3)


def test_meta_gradient_equals_mean_of_task_gradients(learner_name):
    learner = LEARNERS[learner_name]
    sampler = make_training_sampler(learner_name)
    train_state = train_learner(learner_name)

    @jax.jit
    def compute_task_gradient(keys):
        compute_gradient = jax.grad(learner.objective, has_aux=True)
        return compute_gradient(
            train_state.params, train_state.state, keys[1], sampler(keys[0]), train_state.step
        )

    task_results = [
        compute_task_gradient(keys) for keys in jax.random.split(train_state.key, (7, 2))
    ]
    grads, (state, _) = jax.tree.map(lambda *leaves: np.mean(leaves, 0), *task_results)
    compute_meta_gradient = functools.partial(
        outer_loop.compute_meta_gradient, learner, meta_batch=7, chunk=2
    )
    assert_trees_close(
        jax.jit(compute_meta_gradient)(sampler, train_state)[:2], (grads, state), 1e-3
    )


@pytest.mark.slow
def test_meta_step_lowers_for_tpu_and_cuda(learner_name):
    algo, _, head = learner_name.partition("-")
    config = resolve_config(
        "omniglot", {"algo": algo, "head": head or "finetune", "filters": 8, "train_ways": 5}
    )
    images = metajax.Classes.from_arrays(np.zeros((100, 16, 16, 1), np.uint8), np.arange(100) % 5)
    sampler = metajax.episodes(images, ways=5, shots=3, queries=1)
    learner, optimizer = build_learner(config, (16, 16, 1), 5), build_optimizer(config)
    step = metajax.meta_step(learner, sampler, optimizer, meta_batch=6, chunk=2)
    with jax.numpy_rank_promotion("allow"):
        train_state = jax.eval_shape(lambda: metajax.init(learner, sampler, optimizer))
        leaves, structure = jax.tree.flatten((step, train_state))

        def run_flattened_step(*leaves):
            step, train_state = structure.unflatten(leaves)
            return jax.tree.leaves(step(train_state))

        for platform in ("tpu", "cuda"):
            export_step = jax.export.export(jax.jit(run_flattened_step), platforms=[platform])
            program = export_step(*leaves).mlir_module()
            assert "stablehlo.convolution" in program
            assert "lapack" not in program
