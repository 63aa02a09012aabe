"""Idle devices hold no copies, and a user's own mesh or placement changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import metajax
from metajax import Batch, Task, parallel, placement

BATCH = Batch(np.ones((2, 1), np.float32), np.full((2, 1), 2, np.float32))
OPTIMIZER = optax.sgd(1.0)


def sample_task(key):
    return Task(BATCH, BATCH)


def build_learner():
    """An inner step halves the distance of both weights' mean to 2, and so does an outer step."""
    network = metajax.lift(lambda weights, x: weights.mean() * x, jnp.zeros(2))
    return metajax.maml(network, inner_lr=0.5)


def make_user_mesh():
    return jax.make_mesh((2,), ("data",), axis_types=(AxisType.Explicit,))


def test_training_and_serving_work_under_a_user_mesh():
    with jax.set_mesh(make_user_mesh()):
        learner = build_learner()
        trained = metajax.train(
            learner, sample_task, optax.sgd(2.0), steps=2, meta_batch=2, progress=False
        )
        assert (trained.params["body"] + jnp.ones(2)).tolist() == [2.5, 2.5]
        assert len(trained.history) == 1
        model = metajax.TrainedModel(learner, *trained[:2])
        assert model.adapt(*BATCH[:2], pad=False).predict(BATCH.inputs).tolist() == [[1.75]] * 2


@pytest.mark.slow
def test_experiment_resumes_without_the_user_mesh_that_started_it(tmp_path):
    def run_experiment(steps):
        options = {"name": "maml", "test": sample_task, "episodes": 2, "progress": False}
        return metajax.experiment(
            tmp_path, build_learner(), sample_task, optax.sgd(2.0), steps=steps, **options
        )

    with jax.set_mesh(make_user_mesh()):
        run_experiment(1)
    assert run_experiment(2).params["body"].tolist() == [1.5, 1.5]


def test_arguments_can_be_committed_to_any_devices():
    learner = build_learner()
    train_state = metajax.init(learner, sample_task, OPTIMIZER)
    step = metajax.meta_step(learner, sample_task, OPTIMIZER, meta_batch=1)
    evaluator = metajax.make_evaluator(learner, sample_task, episodes=2)
    sharded = NamedSharding(make_user_mesh(), PartitionSpec("data"))
    for target in (*jax.devices()[::2], sharded):
        params = jax.device_put(jax.device_get(train_state.params), target)
        assert evaluator(params, train_state.state).curve == [4, 1]
        assert step(train_state._replace(params=params))[0].params["body"].tolist() == [0.5, 0.5]


def test_training_computes_only_on_devices_with_a_task():
    learner, calls = build_learner(), []

    def sample_and_count(key):
        jax.debug.callback(lambda _: calls.append(1), key)
        return sample_task(key)

    initial_state = metajax.init(learner, sample_task, OPTIMIZER)
    trained = metajax.train(
        learner,
        sample_and_count,
        OPTIMIZER,
        steps=1,
        meta_batch=1,
        resume_from=initial_state,
        progress=False,
    )
    assert len(calls) == 1
    assert (trained.params["body"] - initial_state.params["body"]).tolist() == [0.5, 0.5]


def test_map_rows_skips_padding():
    seen_rows = []

    def scale_row(factor, row):
        jax.debug.callback(lambda row: seen_rows.append(int(row)), row)
        return factor * row

    assert parallel.map_rows(scale_row, 2, np.arange(5)).tolist() == [0, 2, 4, 6, 8]
    assert sorted(seen_rows) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("convert", [lambda x: x[1:], lambda x: jnp.asarray(x[1:])])
def test_cpu_devices_share_one_copy_that_survives_donation(convert):
    source = convert(np.arange(5000, dtype=np.float32))
    replicated = placement.replicate_tree(source)
    assert len({x.data.unsafe_buffer_pointer() for x in replicated.addressable_shards}) == 1
    result = jax.jit(lambda x: x + 1, donate_argnums=0)(replicated)
    for shard in result.addressable_shards:
        np.testing.assert_array_equal(shard.data, np.arange(2, 5001))
    np.testing.assert_array_equal(source, np.arange(1, 5000))
