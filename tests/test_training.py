"""The outer step, the loop and the evaluator."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from metajax import Batch, Learner, Task, outer_loop, parallel
from metajax.losses import compute_squared_error
from metajax.training.loop import DivergedError
from tests.support import (
    LEARNERS,
    assert_trees_close,
    assert_trees_equal,
    has_different_leaves,
    make_gaussian_classes,
    make_sampler,
)

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("task_count", "chunk"), [(1, 1), (2, 5), (7, 1), (7, 2), (12, 2), (13, 100)]
)
def test_average_and_map_include_each_task_once(task_count, chunk):
    def compute_value(offset, index):
        return jnp.where(index < task_count, index.astype(float) ** 2 + offset, jnp.nan)

    expected = np.arange(task_count) ** 2 + 0.5
    assert_trees_close(
        jax.jit(lambda x: parallel.average_over_tasks(compute_value, x, task_count, chunk))(0.5),
        expected.mean(),
    )
    assert_trees_close(
        jax.jit(lambda x: parallel.map_over_tasks(compute_value, x, task_count, chunk))(0.5),
        expected,
    )


def test_cpu_devices_share_one_copy_of_the_data():
    examples = jax.tree.leaves(outer_loop.replicate_sampler(make_sampler()))[0]
    assert len({shard.data.unsafe_buffer_pointer() for shard in examples.addressable_shards}) == 1


@pytest.mark.slow
def test_memory_is_constant_in_meta_batch():
    def measure_temporary_bytes(meta_batch):
        learner, optimizer = LEARNERS["maml"], optax.adam(0.1)
        step = metajax.meta_step(learner, make_sampler(), optimizer, meta_batch=meta_batch, chunk=1)
        train_state = metajax.init(learner, make_sampler(), optimizer)
        compiled = jax.jit(step.func).lower(*step.args, train_state).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(60) < measure_temporary_bytes(6) + 60 * 64  # Only the keys grow.


@pytest.mark.slow
def test_training_traces_objective_once_and_is_determined_by_seed():
    calls, learner = [], LEARNERS["anil"]
    counting_learner = learner._replace(
        objective=lambda *args: calls.append(1) or learner.objective(*args)
    )
    optimizer = optax.adam(0.01)
    trained = metajax.train(
        counting_learner, make_sampler(), optimizer, steps=25, meta_batch=8, chunk=1
    )
    assert len(calls) == 1
    step = metajax.meta_step(learner, make_sampler(), optimizer, meta_batch=8)
    train_states = [metajax.init(learner, make_sampler(), optimizer, seed) for seed in (0, 1)]
    for _ in range(25):
        train_states = [jax.block_until_ready(step(train_state)[0]) for train_state in train_states]
    assert_trees_close(train_states[0], trained, 1e-4)
    assert has_different_leaves(train_states[1].params, trained.params)


def make_constant_learner(objective=None):
    """Returns a learner that predicts its scalar parameter for every input."""
    return Learner(
        init=lambda key, task: (jnp.zeros(()), {}),
        adapt=lambda params, state, key, support: params,
        predict=lambda adapted, inputs: jnp.full(len(inputs), adapted),
        objective=objective,
    )


def sample_noise_task(key):
    batch = Batch(jnp.zeros(1), jax.random.normal(key, (1,)))
    return Task(batch, batch)


def test_nonfinite_step_is_dropped():
    def compute_objective(params, state, key, task, step):
        return params * jnp.where(step == 3, jnp.nan, 1.0), (state, {})

    trained = metajax.train(
        make_constant_learner(compute_objective),
        sample_noise_task,
        optax.sgd(1.0),
        steps=10,
        meta_batch=2,
    )
    assert (trained.params, trained.step, trained.failures) == (-9, 10, 0)


def test_persistent_divergence_raises_error_that_mentions_eps_root():
    network_with_unused_weights = metajax.lift(lambda w, x: x @ w[:, :3] ** 2, jnp.zeros((6, 4)))
    learner = metajax.maml(network_with_unused_weights, inner_lr=optax.adam(0.1))
    with pytest.raises(DivergedError, match="eps_root"):
        metajax.train(learner, make_sampler(), optax.adam(0.1), steps=1000)


def test_confidence_interval_covers_true_mean_and_episodes_are_fixed():
    scores = metajax.evaluate(make_constant_learner(), 0.0, {}, sample_noise_task, episodes=4000)
    # The square of a standard normal has mean 1 and variance 2.
    assert scores.ci95 == pytest.approx(1.96 * np.sqrt(2 / 4000), rel=0.1)
    assert abs(scores.mean - 1) < scores.ci95 * 1.5
    assert str(scores).endswith("(4000 episodes, inductive)")
    prefix_scores = metajax.evaluate(
        make_constant_learner(), 0.0, {}, sample_noise_task, episodes=10, chunk=1
    )
    assert_trees_close(prefix_scores.values, scores.values[:10])
    with pytest.raises(ValueError, match="inductively"):
        metajax.evaluate(make_constant_learner(), 0.0, {}, sample_noise_task, transductive=True)


@pytest.mark.slow
def test_last_curve_point_equals_adapted_score():
    learner = LEARNERS["maml"]
    model = metajax.init(learner, make_sampler(), optax.sgd(0.1))[:2]
    curve_scores, final_scores = (
        metajax.evaluate(learner, *model, make_sampler(), curve=curve) for curve in (True, False)
    )
    assert curve_scores.values.shape == (600, 3)
    assert_trees_equal(curve_scores.values[:, -1:], final_scores.values)


def test_evaluate_rejects_invalid_labels_integer_outputs_and_nan_params():
    classes = metajax.Classes.from_arrays(np.eye(8, dtype="f"), np.arange(8) // 2).subset(range(4))
    three_way_sampler, four_way_sampler = (
        metajax.episodes(classes, ways=ways, shots=1, queries=1) for ways in (3, 4)
    )
    learner = metajax.protonet(metajax.lift(lambda w, x: w * x, np.float32(1)), ways=3)
    argmax_learner = learner._replace(predict=lambda *args: learner.predict(*args).argmax(-1))
    params, state = {"body": np.float32(1), "head": {}}, {"body": {}}
    for arguments, message in [
        ((learner, params, state, four_way_sampler), "no output for"),
        ((argmax_learner, params, state, three_way_sampler), "a score for each class"),
        (
            (learner, {**params, "body": np.float32("nan")}, state, three_way_sampler),
            "params without NaN; got NaN in the leaf 'body'",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            metajax.evaluate(*arguments, episodes=2)


def test_invalid_arguments_raise_descriptive_errors():
    from metajax.models import MLP

    learner, adam = metajax.maml(metajax.lift(lambda w, x: w * x, np.float32(1))), optax.adam(0.1)
    sampler = lambda key: Task(*[Batch(jnp.ones((2, 1)), jnp.ones((2, 1)))] * 2)
    train_one_step = lambda *args: metajax.train(*args, steps=1, progress=False)
    learner_without_state = learner._replace(objective=lambda params, *_: (params["body"], {}))
    for invalid_call, message in [
        (lambda: metajax.maml(MLP(), 3), "metajax.lift"),
        (lambda: metajax.protonet(MLP(), 3), "metajax.lift"),
        (lambda: metajax.adapt({}, jnp.sum, None), "loss_fn, the first argument.*got a dict"),
        (lambda: train_one_step(learner, adam, sampler), "function of a key"),
        (lambda: train_one_step(learner._replace(init=lambda *_: {}), sampler, adam), "init must"),
        (lambda: train_one_step(learner_without_state, sampler, adam), "objective must"),
    ]:
        with pytest.raises(TypeError, match=message):
            invalid_call()


def test_malformed_task_raises_descriptive_error():
    mismatched_batch = Batch(jnp.zeros((4, 1)), jnp.zeros(3))
    with pytest.raises(metajax.InputError, match="support batch to have one leading axis"):
        metajax.train(
            make_constant_learner(),
            lambda key: Task(mismatched_batch, mismatched_batch),
            optax.sgd(1.0),
            steps=1,
        )
    with pytest.raises(TypeError, match="must return Task"):
        metajax.train(
            make_constant_learner(),
            lambda key: (mismatched_batch, mismatched_batch),
            optax.sgd(1.0),
            steps=1,
        )


def test_regression_targets_never_broadcast():
    assert_trees_equal(compute_squared_error(jnp.ones((3, 1)), jnp.zeros(3)), np.ones(3))
    with pytest.raises(ValueError, match="do not match"):
        compute_squared_error(jnp.ones((3, 3)), jnp.zeros(3))


def test_data_over_memory_limit_raises_error_with_size():
    parallel.check_device_memory(make_gaussian_classes().examples.nbytes)
    with pytest.raises(metajax.InputError, match=r"at most .* GiB .*got 1048576\.0 GiB"):
        parallel.check_device_memory(2**50)


def test_import_defers_large_dependencies_and_preserves_jax_config():
    code = """
import sys, jax, optax
before = dict(jax.config.values)
import metajax
deferred = {"flax", "orbax", "matplotlib", "tensorflow_datasets", "PIL", "mujoco"}
imported = deferred & set(sys.modules)
assert not imported, imported
assert dict(jax.config.values) == before
jax.config.update("jax_num_cpu_devices", 2)  # Fails once a backend has started.
"""
    subprocess.run([sys.executable, "-c", code], check=True)
