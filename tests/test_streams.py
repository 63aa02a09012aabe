"""Training and evaluation on iterables of tasks."""

import functools
import itertools
import json
import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from metajax import Batch, InputError, Task, outer_loop
from metajax.data.tasks import streams
from metajax.data.tasks.streams import TaskPosition, TaskStream
from metajax.runs.resumable_loop import restore_checkpoint
from metajax.runs.run_directory import RunDirectory
from metajax.training import task_feeds
from metajax.training.episode_sources import split_episode_keys
from tests.support import LEARNERS, assert_trees_close, assert_trees_equal, make_sampler

INNER_LR, OUTER_LR, META_BATCH = 0.1, 0.05, 2
NETWORK = metajax.lift(lambda weight, x: weight * x, jnp.float32(0))
LEARNER = metajax.maml(NETWORK, inner_lr=INNER_LR)
OPTIMIZER = optax.sgd(OUTER_LR)


def make_task(index, seed=0, is_ragged=False):
    rng = np.random.default_rng((seed, index))
    slope, row_counts = rng.normal(2), rng.integers(1, 15, 2) if is_ragged else (3, 4)
    return Task(*(Batch(x, slope * x) for x in map(rng.random, row_counts)))


def generate_tasks(count=10**6, **options):
    return (make_task(index, **options) for index in range(count))


def compute_query_loss(weight, task):
    """Returns MAML's loss on `weight * x` and its derivative, in closed form."""
    (x, y, _), (query_x, query_y, _) = task
    errors = (weight - INNER_LR * 2 * np.mean((weight * x - y) * x)) * query_x - query_y
    derivative = 2 * np.mean(errors * query_x) * (1 - INNER_LR * 2 * np.mean(x * x))
    return np.mean(errors**2), derivative


def assert_trained_on(params, tasks):
    weight = 0.0
    for batch in itertools.batched(tasks, META_BATCH):
        weight -= OUTER_LR * np.mean([compute_query_loss(weight, task)[1] for task in batch])
    np.testing.assert_allclose(params["body"], weight, rtol=1e-5)


def run_training(tasks, steps, learner=LEARNER, **options):
    return metajax.train(
        learner, tasks, OPTIMIZER, steps=steps, meta_batch=META_BATCH, progress=False, **options
    )


def run_evaluation(tasks, learner=LEARNER, **options):
    model = learner.init(jax.random.key(0), make_task(0))
    return metajax.evaluate(learner, *model, tasks, curve=False, **options)


def run_experiment(path, tasks, steps, learner=LEARNER, **options):
    options = {"test": generate_tasks(5, seed=1), "meta_batch": META_BATCH} | options
    return metajax.experiment(
        path, learner, tasks, OPTIMIZER, name="maml", steps=steps, progress=False, **options
    )


def raise_interrupt(record):
    raise KeyboardInterrupt


class CountingLoader:
    """A loader with PyTorch's state methods, which counts the tasks that it has produced."""

    def __init__(self, start=0, seed=0):
        self.index, self.seed, self.read_count = start, seed, 0

    def __iter__(self):
        while True:
            self.index, self.read_count = self.index + 1, self.read_count + 1
            yield make_task(self.index - 1, self.seed)

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]


@pytest.mark.slow
@pytest.mark.core
def test_iterable_and_sampler_give_the_same_weights_and_scores():
    learner, sampler, steps, meta_batch = LEARNERS["protonet"], make_sampler(), 12, 5
    options = {"steps": steps, "meta_batch": meta_batch, "progress": False}
    expected = metajax.train(learner, sampler, OPTIMIZER, **options)

    @jax.jit
    @jax.vmap
    def sample_step(step):
        keys = outer_loop.split_task_keys(expected._replace(step=step), meta_batch)
        return jax.vmap(sampler)(keys[:, 0])

    stacked = jax.device_get(sample_step(jnp.arange(steps)))
    tasks = [jax.tree.map(lambda x, i=i: x[i], stacked) for i in np.ndindex(steps, meta_batch)]
    actual = metajax.train(learner, iter(tasks), OPTIMIZER, **options)
    assert_trees_close(actual, expected, 1e-6)
    assert [record["step"] for record in actual.history] == [10, 12]

    sample_episode = jax.jit(lambda index: sampler(split_episode_keys(index)[0]))
    scores = [
        metajax.evaluate(learner, *expected[:2], source, episodes=7).values
        for source in (sampler, map(sample_episode, itertools.count()))
    ]
    np.testing.assert_array_equal(*scores)


def test_unequal_tasks_match_the_closed_form_with_few_traces():
    traced_shapes = set()

    def compute_objective(params, state, key, task, step):
        traced_shapes.add((task.support.inputs.shape, task.query.inputs.shape))
        return LEARNER.objective(params, state, key, task, step)

    learner, tasks = LEARNER._replace(objective=compute_objective), generate_tasks(is_ragged=True)
    trained = run_training(tasks, 40, learner)
    assert_trained_on(trained.params, generate_tasks(80, is_ragged=True))
    assert len(traced_shapes) <= 6  # The tasks have 67 distinct sizes.
    tasks = list(generate_tasks(110, is_ragged=True))
    expected = [compute_query_loss(0.0, task)[0] for task in tasks]
    np.testing.assert_allclose(run_evaluation(tasks).values[:, 0], expected, rtol=1e-4)


def make_unmasked_learner():
    """Predicts the mean support target times a weight, whose initial 0 hides the ignored mask."""

    def predict(adapted, inputs):
        return adapted * inputs

    def adapt(params, state, key, support):
        return params * support.targets.mean()

    def compute_objective(params, state, key, task, step):
        errors = predict(adapt(params, state, key, task.support), task.query.inputs)
        return jnp.mean((errors - task.query.targets) ** 2, where=task.query.mask), (state, {})

    return metajax.Learner(lambda key, task: (jnp.zeros(()), {}), adapt, predict, compute_objective)


def test_ignored_mask_is_refused_in_training_and_unpadded_in_evaluation(caplog):
    learner, tasks = make_unmasked_learner(), list(generate_tasks(3, is_ragged=True))
    with pytest.raises(InputError, match=r"Padding task \d .* changes the loss.*Batch.mask"):
        run_training(tasks, 1, learner)
    scores = metajax.evaluate(learner, jnp.ones(()), {}, tasks)
    expected = [np.mean((s.targets.mean() * q.inputs - q.targets) ** 2) for s, q in tasks]
    np.testing.assert_allclose(scores.values[:, 0], expected, rtol=1e-5)
    assert "compiled anew" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("is_scalar", [False, True])
def test_metric_of_the_whole_batch_is_never_scored_on_padding(is_scalar):
    def compute_specificity(outputs, targets):
        specificity = jnp.sum((outputs <= 0) & (targets <= 0)) / jnp.sum(targets <= 0)
        return specificity if is_scalar else jnp.full(len(targets), specificity)

    learner = metajax.maml(metajax.lift(lambda w, x: w * x, jnp.float32(1)), inner_steps=0)
    # The shorter task is predicted perfectly, and so has the same specificity with any padding.
    perfect = Batch(np.float32([1, -1, -1]), np.float32([1, -1, -1]))
    imperfect = Batch(np.float32([1, -1, -1, 1, 1]), np.float32([1, 1, 1, -1, 1]))
    tasks = [Task(perfect, query) for query in (perfect, imperfect)]
    model = learner.init(jax.random.key(0), tasks[0])
    scores = metajax.evaluate(learner, *model, tasks, metric=compute_specificity)
    assert scores.values[:, -1].tolist() == pytest.approx([1, 0])


def test_random_draws_that_depend_on_padding_are_no_difference():
    def compute_objective(params, state, key, task, step):
        loss, extras = LEARNER.objective(params, state, key, task, step)
        return loss + jax.random.normal(key, task.query.inputs.shape)[-1], extras

    def divide_by_padded_count(params, state, key, task, step):
        loss, extras = compute_objective(params, state, key, task, step)
        return 100 * loss.clip(5) / len(task.query.inputs), extras

    tasks = list(generate_tasks(2, is_ragged=True))
    trained = run_training(tasks, 1, LEARNER._replace(objective=compute_objective))
    assert_trained_on(trained.params, tasks)
    with pytest.raises(InputError, match="changes the loss"):
        run_training(tasks, 1, LEARNER._replace(objective=divide_by_padded_count))


@pytest.mark.slow
def test_transductive_experiment_scores_a_generator_twice_and_names_labels(tmp_path):
    def generate_episodes(count, label_offset=0):
        rng, labels = np.random.default_rng(count), np.arange(3) + label_offset
        return (Task(*(Batch(rng.random((3, 6)), labels) for _ in "sq")) for _ in range(count))

    learner, options = LEARNERS["protonet"], {"test": generate_episodes(6), "transductive": True}
    *model, result = run_experiment(tmp_path / "run", generate_episodes(2), 1, learner, **options)
    expected = metajax.evaluate(learner, *model, list(generate_episodes(6)))
    assert (result["episodes"], result["inductive_accuracy"]) == (6, pytest.approx(expected.mean))
    with pytest.raises(InputError, match=r"task 0 of the iterable\): Expected labels from 0 to 2"):
        run_training(generate_episodes(2, label_offset=1), 1, learner)


def test_reused_buffers_are_copied_and_equal_tasks_get_no_mask():
    def overwrite_buffers():
        buffers = jax.tree.map(np.float32, make_task(0))
        for task in generate_tasks():
            jax.tree.map(np.copyto, buffers, task)
            yield buffers

    def compute_objective(params, state, key, task, step):
        assert (task.support.mask, task.query.mask) == (None, None)
        return LEARNER.objective(params, state, key, task, step)

    trained = run_training(overwrite_buffers(), 21, LEARNER._replace(objective=compute_objective))
    assert_trained_on(trained.params, generate_tasks(42))


def test_prefetching_is_one_bounded_call_ahead(monkeypatch):
    monkeypatch.setattr(task_feeds, "MAX_BLOCK_BYTES", 3 * META_BATCH * 14 * 4)  # Three steps.
    loader, read_counts, thread_count = CountingLoader(), {}, threading.active_count()

    def record_read_count(record):
        read_counts[record["step"]] = loader.read_count
        assert threading.active_count() <= thread_count + 1  # tqdm can start its monitor.

    run_training(loader, 7, callback=record_read_count)
    assert read_counts == {2: 8, 4: 12, 6: 14, 7: 14}


def test_each_device_receives_only_its_tasks():
    tasks = metajax.parallel.shard_tasks(np.arange(12).reshape(2, 6))
    shards = [shard.data.tolist() for shard in tasks.value.addressable_shards]
    assert shards == [[[0, 1], [6, 7]], [[2, 3], [8, 9]], [[4, 5], [10, 11]]]


def test_loader_error_surfaces_after_the_earlier_steps():
    def fail_late():
        yield from generate_tasks(27)
        raise ConnectionError("unreadable")

    with pytest.raises(ConnectionError, match="unreadable"):
        run_training(fail_late(), 50)
    assert_trained_on(metajax.recover_state().params, generate_tasks(26))


def change_support(task, **fields):
    return task._replace(support=task.support._replace(**fields))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: change_support(t, inputs={"x": t.support.inputs}), "task 1 .*support/inputs/x"),
        (
            lambda t: change_support(t, inputs=np.ones((3, 2))),
            r"support/inputs in task 1.*\(3, 2\)",
        ),
        (lambda t: change_support(t, targets=np.arange(3)), "support/targets in task 1.*got int32"),
        (lambda t: change_support(t, targets=np.ones(2)), r"targets in task 1.*got float32 \(2,\)"),
        (lambda t: change_support(t, targets=np.array([2**40] * 3)), "targets in task 1.*fit"),
        (lambda t: change_support(t, targets=np.array(list("abc"))), "numbers as support/targets"),
        (list, r"task 1 .* got a list\['Batch', 'Batch'\].*batch_size=None"),
    ],
)
def test_changed_task_is_named_and_never_skipped(change, message):
    stream = TaskStream([make_task(0), change(make_task(1)), make_task(2)])
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            stream.peek_tasks(0, 2, is_required=True)


def test_stacked_tasks_are_refused():
    stacked = jax.tree.map(lambda *rows: np.stack(rows), *generate_tasks(2))
    with pytest.raises(InputError, match=r"a stack of 2.*batch_size=None"):
        run_training([stacked], 1)


def test_per_task_values_are_not_padded():
    def make_item(row_count):
        inputs = {"x": [1.0] * row_count, "rate": 0.5, "code": metajax.PerTask(np.ones(2))}
        return Task(Batch(inputs, None), Batch(inputs, None, np.ones(row_count, bool)))

    stream = TaskStream([make_item(2), make_item(3)])
    tasks = stream.peek_tasks(0, 2)
    support, query = stream.format.stack_tasks(tasks, task_feeds.grow_size(None, tasks), 2)
    assert [x.shape for x in jax.tree.leaves(support.inputs)] == [(2, 2), (2,), (2, 8)]
    assert support.mask.sum(1).tolist() == query.mask.sum(1).tolist() == [2, 3]


def test_nan_rows_are_named(caplog):
    tasks = list(generate_tasks(60))
    tasks[5].query.inputs[2] = np.nan
    assert run_training(tasks, 30).dropped_steps == 1
    assert "task 1 of step 2 (task 5 of the iterable), rows [2] of the query inputs" in caplog.text
    assert run_evaluation(tasks[:7]).diverged_count == 1
    assert "In episode 5, rows [2]" in caplog.text


def test_resuming_neither_repeats_nor_skips():
    generator = generate_tasks()
    with pytest.raises(KeyboardInterrupt):
        run_training(generator, 25, callback=raise_interrupt)
    stopped = metajax.recover_state()
    expected = run_training(generator, 25, resume_from=stopped)  # Its next tasks were prefetched.
    assert_trained_on(expected.params, generate_tasks(50))
    assert_trees_equal(next(generator), make_task(50))
    unpickled = pickle.loads(pickle.dumps(stopped))
    assert_trees_equal(run_training(generate_tasks(), 25, resume_from=unpickled), expected)
    for tasks, state, message in [
        (generator, stopped, "has advanced to task"),
        (generate_tasks(seed=1), stopped, "has other tasks as its first 20.*task_position=0"),
        (generate_tasks(7), stopped, "ended after 7 tasks"),
        (generate_tasks(), jax.tree.map(jnp.asarray, stopped), "task_position=N"),
    ]:
        with pytest.raises(InputError, match=message):
            run_training(tasks, 25, resume_from=state)
    skipped = run_training(generate_tasks(), 25, resume_from=stopped._replace(task_position=20))
    assert_trees_equal(skipped, expected)


def test_loader_state_round_trips_without_pickle(caplog):
    state = {
        "rng": np.random.default_rng(0).bit_generator.state,
        3: (b"\x00\xff", [np.float32(2), None], {1, 2}),
        "order": np.arange(3, dtype=np.uint16),
    }
    decoded = TaskPosition.decode(TaskPosition(4, 9, None, state).encode())
    assert repr(decoded.state) == repr(state)
    assert TaskPosition.decode(TaskPosition(4, 9, None, object()).encode()) == TaskPosition(4, 9)
    assert "contains a object" in caplog.text


def test_episode_count_follows_the_iterable():
    assert len(list(streams.Episodes(generate_tasks(), None))) == 600
    assert len(list(streams.Episodes([make_task(0)] * 601, None))) == 601
    assert len(list(streams.Episodes(generate_tasks(3), None))) == 3
    with pytest.raises(InputError, match="ended after 3 tasks; expected episodes=4"):
        list(streams.Episodes(generate_tasks(3), 4))


def test_evaluator_repeats_a_one_shot_iterable_from_disk(monkeypatch):
    monkeypatch.setattr(streams, "_MAX_MEMORY_BYTES", 1)
    evaluator = metajax.make_evaluator(LEARNER, generate_tasks(4), curve=False)
    for weight in (0.0, 1.0):
        scores = evaluator({"body": jnp.float32(weight), "head": {}}, {"body": {}})
        expected = [compute_query_loss(weight, task)[0] for task in generate_tasks(4)]
        np.testing.assert_allclose(scores.values[:, 0], expected, rtol=1e-5)


def test_interrupt_inside_the_iterator_is_not_resumed_past_its_task():
    tasks = map(lambda i: raise_interrupt(i) if i == 25 else make_task(i), range(99))  # noqa: C417
    with pytest.raises(KeyboardInterrupt):
        run_training(tasks, 25)
    with pytest.raises(InputError, match="interrupted while it produced task 25"):
        run_training(tasks, 25, resume_from=metajax.recover_state())
    assert_trained_on(metajax.recover_state().params, generate_tasks(24))


def test_own_loop_takes_stacked_tasks():
    step = metajax.meta_step(LEARNER, None, OPTIMIZER, meta_batch=META_BATCH)
    train_state = metajax.init(LEARNER, make_task(0), OPTIMIZER)
    for tasks in itertools.batched(generate_tasks(6), META_BATCH):
        train_state, _ = step(train_state, jax.tree.map(lambda *rows: np.stack(rows), *tasks))
    assert_trained_on(train_state.params, generate_tasks(6))
    with pytest.raises(InputError, match="leading axis of meta_batch=2"):
        step(train_state, make_task(0))


def make_frozen_learner(table):
    weights = {"weight": jnp.float32(0), "table": table}
    network = metajax.lift(lambda w, x: w["weight"] * x + w["table"].mean(), weights)
    return metajax.maml(metajax.freeze(network, lambda path: path == "table"), inner_lr=INNER_LR)


@pytest.mark.slow
def test_other_frozen_weights_are_refused_and_restoring_copies_none(tmp_path):
    learner, other = (make_frozen_learner(np.arange(4, dtype=np.float32)[::x]) for x in (1, -1))
    trained = run_training(generate_tasks(), 1, learner)
    assert run_training(generate_tasks(), 2, learner, resume_from=trained).step == 2
    with pytest.raises(InputError, match="the learner's frozen parameters"):
        run_training(generate_tasks(), 2, other, resume_from=trained)
    run_experiment(tmp_path / "run", generate_tasks(), 1, learner)
    with pytest.raises(InputError, match="different run: the values of the frozen parameters"):
        run_experiment(tmp_path / "run", generate_tasks(), 2, other)
    assert (tmp_path / "run/result.json").exists()
    for model in restore_checkpoint(RunDirectory(tmp_path / "run"), trained):
        assert model.params["body"]["table"].value is trained.params["body"]["table"].value


def test_several_processes_are_refused(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(InputError, match="requires a single process"):
        run_training(generate_tasks(), 1)


@pytest.mark.slow
def test_experiment_keeps_its_work_and_verifies_the_tasks(tmp_path):
    run = functools.partial(run_experiment, tmp_path / "run", steps=30)
    with pytest.raises(InputError, match="ended after 27 tasks"):
        run(generate_tasks(27), val=generate_tasks(3, seed=2))
    run = functools.partial(run, val=list(generate_tasks(3, seed=2)))
    outcome = run(generate_tasks())
    assert_trained_on(outcome.params, generate_tasks(60))
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [10, 13, 20, 30]
    weight = float(outcome.params["body"])
    expected = [compute_query_loss(weight, task)[0] for task in generate_tasks(5, seed=1)]
    np.testing.assert_allclose(outcome.result["episode_scores"], expected, rtol=1e-3)
    with pytest.raises(InputError, match="cannot resume at task 60"):
        run(itertools.chain(generate_tasks(9), generate_tasks(seed=5)))
    with pytest.raises(InputError, match=r"train iterable yields other.*test iterable yields"):
        run(generate_tasks(seed=3), test=generate_tasks(5, seed=4))


@pytest.mark.slow
def test_experiment_restores_the_last_consumed_state(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_experiment(tmp_path / "run", CountingLoader(start=7), 25, callback=raise_interrupt)
    with pytest.raises(InputError, match="train iterable yields other tasks"):
        run_experiment(tmp_path / "run", CountingLoader(start=7, seed=1), 25)
    loader = CountingLoader(start=99)  # An unseeded loader starts elsewhere.
    outcome = run_experiment(tmp_path / "run", loader, 25)
    assert_trained_on(outcome.params, map(make_task, range(7, 57)))
    assert loader.read_count == 2 * META_BATCH + 30
