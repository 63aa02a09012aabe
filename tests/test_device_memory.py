"""Chunks fit the device's memory, and sizes that cannot fit are refused."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from metajax import Batch, InputError, Task, parallel, rl
from metajax.task_program import TaskProgram
from tests.support import assert_trees_close

WIDTH, TASK_COUNT, MEMORY_BYTES = 2**14, 48, 2**22
OPTIMIZER = optax.sgd(0.1)
# Small tasks and large weights, for which the size of a task suggests too large a chunk.
LEARNER = metajax.maml(
    metajax.lift(
        lambda weights, x: jnp.tanh(x @ weights).mean(1, keepdims=True),
        np.linspace(-1, 2, WIDTH, dtype=np.float32)[None],
    )
)


def sample_task(key, example_count=2):
    inputs = jax.random.normal(key, (example_count, 1))
    return Task(Batch(inputs, 2 * inputs), Batch(-inputs, -2 * inputs))


TASKS = jax.device_get(jax.vmap(sample_task)(jax.random.split(jax.random.key(0), TASK_COUNT)))
TASK_LIST = [jax.tree.map(lambda x, i=i: x[i], TASKS) for i in range(TASK_COUNT)]


@pytest.fixture
def allocated_bytes(monkeypatch):
    """Returns a list of what each measured program allocates on one device."""
    byte_counts, compute_fraction = [], parallel.compute_memory_fraction

    def record_bytes(program):
        analysis = program.memory_analysis()
        byte_counts.append(analysis.temp_size_in_bytes + analysis.output_size_in_bytes)
        return compute_fraction(program)

    monkeypatch.setattr(parallel, "compute_memory_fraction", record_bytes)
    return byte_counts


def train_once(source, **options):
    options = {"steps": 1, "meta_batch": TASK_COUNT, "progress": False, **options}
    return metajax.train(LEARNER, source, OPTIMIZER, **options).params


def evaluate_initial_model(source, **options):
    model = LEARNER.init(jax.random.key(0), TASK_LIST[0])
    return metajax.evaluate(LEARNER, *model, source, episodes=TASK_COUNT, **options).values


def take_stacked_step():
    step = metajax.meta_step(LEARNER, None, OPTIMIZER, meta_batch=TASK_COUNT)
    return step(metajax.init(LEARNER, TASK_LIST[0], OPTIMIZER), TASKS)[0].params


@pytest.mark.parametrize(
    "compute_result",
    [
        pytest.param(lambda: train_once(sample_task), id="train"),
        pytest.param(lambda: evaluate_initial_model(TASK_LIST), id="evaluate-iterable"),
        pytest.param(take_stacked_step, id="stacked", marks=pytest.mark.slow),
    ],
)
def test_chunk_shrinks_to_fit_with_equal_results(compute_result, allocated_bytes, monkeypatch):
    expected = compute_result()
    assert 3 * allocated_bytes[0] > MEMORY_BYTES  # The three CPU devices share the memory.
    monkeypatch.setattr(parallel, "get_device_memory", lambda: MEMORY_BYTES)
    allocated_bytes.clear()
    assert_trees_close(compute_result(), expected)
    assert len(allocated_bytes) > 1
    assert 3 * allocated_bytes[-1] < MEMORY_BYTES


def test_program_that_fits_compiles_once(caplog):
    def sum_indices(chunk_size, offset):
        return parallel.average_over_tasks(lambda x, index: x + index, offset, 7, chunk_size)

    program = TaskProgram(sum_indices, 7, None)
    with jax.log_compiles():
        assert [program(np.ones((), np.float32)) for _ in range(2)] == [4, 4]
    assert caplog.text.count("Finished XLA compilation of jit(sum_indices)") == 1


def test_refusal_names_an_example_count_that_fits(monkeypatch):
    monkeypatch.setattr(parallel, "get_device_memory", lambda: 4 * MEMORY_BYTES)
    with pytest.raises(InputError, match=r"chunk=1\. .* instead of 2,000") as error:
        train_once(lambda key: sample_task(key, 1000), meta_batch=1)
    example_count = int(re.search(r"about (\d+) examples", str(error.value))[1])
    assert example_count > 10
    train_once(lambda key: sample_task(key, example_count // 2), meta_batch=1)


def test_container_limit_bounds_device_memory(tmp_path, monkeypatch):
    limit_path = tmp_path / "memory.max"
    monkeypatch.setattr(parallel, "_CONTAINER_LIMIT_PATH", limit_path)
    host_bytes = parallel.get_device_memory()
    for text, expected in (("max\n", host_bytes), ("1048576\n", 2**20)):
        limit_path.write_text(text)
        assert parallel.get_device_memory() == expected


def test_explicit_chunk_is_refused_and_not_reduced(monkeypatch):
    monkeypatch.setattr(parallel, "get_device_memory", lambda: MEMORY_BYTES)
    with pytest.raises(InputError, match="Omit chunk=16"):
        evaluate_initial_model(sample_task, chunk=16)


@pytest.mark.parametrize("source", [sample_task, itertools.repeat(TASK_LIST[0])])
def test_huge_meta_batch_is_refused_before_allocation(source):
    with pytest.raises(InputError, match=r"at most [\d,]+ tasks .* got 1,000,000,000,000"):
        train_once(source, meta_batch=10**12)


@pytest.mark.slow
def test_rl_chunk_shrinks_to_fit_with_equal_returns(allocated_bytes, monkeypatch):
    bandit = rl.Environment(
        sample_task=lambda key: jax.random.randint(key, (), 0, 2),
        reset=lambda key, arm: ((), jnp.ones(1)),
        step=lambda key, arm, state, action: (state, jnp.ones(1), action == arm, True),
        horizon=1,
    )
    agent = rl.Agent(bandit, rl.categorical_policy(2, hidden=(1024,)))
    params = rl.init(agent, OPTIMIZER).params
    expected = rl.evaluate(agent, params, tasks=TASK_COUNT).values
    monkeypatch.setattr(parallel, "get_device_memory", lambda: 2 * allocated_bytes[0])
    assert_trees_close(rl.evaluate(agent, params, tasks=TASK_COUNT).values, expected)
    assert allocated_bytes[-1] < allocated_bytes[0] / 4
