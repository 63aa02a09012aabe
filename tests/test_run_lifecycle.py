"""Continuing, stopping and reopening runs of `metajax.experiment`, and detecting changed code."""

import concurrent.futures
import json
import shutil
import signal
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from metajax import InputError, rl
from metajax.runs import checkpoints, fingerprint
from metajax.runs.resumable_loop import TrainingInterrupted
from metajax.runs.run_directory import RunDirectory
from tests.support import assert_trees_close, assert_trees_equal

SLOPES = np.linspace(1, 3, 500, dtype=np.float32)


def make_sampler(slopes=SLOPES):
    def sample_task(key):
        batch = metajax.Batch(jnp.ones((1, 1)), jax.random.choice(key, slopes, (1, 1)))
        return metajax.Task(batch, batch)

    return sample_task


def make_learner(inner_lr=0.25):
    return metajax.maml(metajax.lift(lambda w, x: w * x, jnp.zeros(())), inner_lr=inner_lr)


def run_experiment(directory, learner=None, optimizer=None, slopes=SLOPES, **arguments):
    defaults = {"name": "line", "steps": 20, "meta_batch": 2, "episodes": 20, "progress": False}
    return metajax.experiment(
        directory,
        learner or make_learner(),
        make_sampler(slopes),
        optimizer or optax.sgd(0.1, momentum=0.5),
        **{"test": make_sampler(slopes), **defaults, **arguments},
    )


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return directory, run_experiment(directory, transductive=True, settings={"inner_lr": 0.25})


@pytest.fixture
def reopen_run(original_run, tmp_path):
    shutil.copytree(original_run[0], tmp_path / "run")
    arguments = {"transductive": True, "settings": {"inner_lr": 0.25}}
    return lambda **changes: run_experiment(tmp_path / "run", **arguments | changes)


def replace_transduce(learner):
    return learner._replace(transduce=lambda *args: 2 * learner.transduce(*args))


def simulate_other_release(monkeypatch):
    versions = fingerprint.get_versions() | {"jax": "99"}
    monkeypatch.setattr(fingerprint, "get_versions", lambda: versions)


@pytest.mark.xdist_group("lifecycle")
@pytest.mark.slow
def test_continued_run_equals_uninterrupted_run(reopen_run, original_run, tmp_path):
    reopen_run(steps=25)
    outcome, expected = reopen_run(steps=40), run_experiment(tmp_path / "long", steps=40)
    assert_trees_equal(
        *(checkpoints.restore_latest(tmp_path / name / "checkpoints") for name in ("run", "long"))
    )
    assert (outcome.result["steps"], outcome.result["mse"]) == (40, expected.result["mse"])
    assert outcome.result["config"]["inner_lr"] == 0.25
    assert json.loads((tmp_path / "run/result.1.json").read_text()) == original_run[1].result
    with pytest.raises(InputError, match="steps was 40, now 20"):
        reopen_run()


@pytest.mark.xdist_group("lifecycle")
def test_finished_run_opens_without_writing_and_off_the_main_thread(
    reopen_run, original_run, tmp_path, monkeypatch
):
    def list_modification_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    expected_times = list_modification_times()
    monkeypatch.delattr(filelock, "FileLock")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(reopen_run).result().result == original_run[1].result
    assert list_modification_times() == expected_times


@pytest.mark.xdist_group("lifecycle")
def test_changed_test_code_data_or_setting_is_refused(reopen_run):
    corrected_slopes = SLOPES.copy()
    corrected_slopes[7] += 1e-3
    for changes in (
        {"learner": replace_transduce(make_learner())},
        {"slopes": corrected_slopes},
        {"settings": {"inner_lr": 0.5}},
    ):
        with pytest.raises(InputError, match="holds a different run"):
            reopen_run(**changes)


@pytest.mark.slow
@pytest.mark.xdist_group("lifecycle")
def test_other_release_never_returns_a_stale_score(reopen_run, original_run, monkeypatch):
    simulate_other_release(monkeypatch)
    assert reopen_run().result == original_run[1].result
    late_decay = optax.piecewise_constant_schedule(0.1, {15: 0.5})
    for changes in (
        {"learner": make_learner(0.27)},
        {"optimizer": optax.sgd(late_decay, momentum=0.5)},
        {"slopes": np.where(np.arange(500) == 7, 9, SLOPES)},
    ):
        with pytest.raises(InputError, match="the tasks or the metric changed"):
            reopen_run(**changes)
    learner = replace_transduce(make_learner())
    params, state, result = reopen_run(learner=learner)
    scores = metajax.evaluate(
        learner, params, state, make_sampler(), episodes=20, transductive=True
    )
    assert result["mse"] == scores.curve != original_run[1].result["mse"]


@pytest.mark.slow
def test_run_resumes_on_another_platform(tmp_path, monkeypatch):
    def stop_training(record):
        raise KeyboardInterrupt

    classes = np.arange(40) % 4
    sampler = metajax.classification_tasks(np.eye(4)[classes], classes, ways=2, shots=1, queries=1)
    learner = metajax.r2d2(metajax.lift(lambda w, x: x @ w, jnp.eye(4)), 2)
    arguments = tmp_path, learner, sampler, optax.sgd(0.1)
    with pytest.raises(KeyboardInterrupt):
        metajax.experiment(*arguments, name="ridge", test=sampler, steps=20, callback=stop_training)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    records = []
    metajax.experiment(*arguments, name="ridge", test=sampler, steps=20, callback=records.append)
    assert [record["step"] for record in records] == [20]


@pytest.mark.slow
def test_early_stopping_and_best_model(tmp_path):
    # The weight approaches 2 as 2 * (1 - 0.99 ** step), and passes the validation optimum of 0.5.
    arguments = {"optimizer": optax.sgd(0.02), "slopes": np.full(1, 2, np.float32), "steps": 100}
    arguments["val"] = make_sampler(np.full(1, 0.5, np.float32))
    records = []
    stopped = run_experiment(
        tmp_path / "stopped", early_stopping_rounds=2, callback=records.append, **arguments
    )
    assert [(record["step"], "val_mse" in record) for record in records][-1] == (50, True)
    assert (stopped.result["steps"], stopped.result["best_step"]) == (50, 30)
    assert_trees_close(stopped.params["body"], 2 * (1 - 0.99**30))
    full = run_experiment(tmp_path / "full", **arguments)
    assert_trees_close(full.params["body"], 2 * (1 - 0.99**100))
    assert_trees_equal(full.best.params, stopped.params)
    assert "the last model is worse" in full.result["summary"]

    def compute_error(outputs, targets):
        return abs(outputs - targets)

    arguments |= {"metric": compute_error, "keep": "best"}
    with pytest.raises(InputError, match="higher_is_better"):
        run_experiment(tmp_path / "custom", **arguments)
    custom = run_experiment(tmp_path / "custom", higher_is_better=False, **arguments)
    assert_trees_equal(custom.params, stopped.params)


@pytest.mark.slow
def test_hangup_and_divergence_save_the_state(tmp_path):
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(TrainingInterrupted, match="SIGHUP, and saved at step 10"):
            run_experiment(
                tmp_path / "hangup", callback=lambda _: signal.raise_signal(signal.SIGHUP)
            )
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert checkpoints.restore_latest(tmp_path / "hangup/checkpoints")["train.step"] == 10

    optimizer = optax.sgd(optax.piecewise_constant_schedule(0.1, {20: np.inf}))
    with pytest.raises(metajax.DivergedError):
        run_experiment(tmp_path / "diverged", optimizer=optimizer, val=make_sampler(), steps=100)
    assert "dropped" in RunDirectory(tmp_path / "diverged").read_json("diverged.json")["message"]
    assert checkpoints.restore_latest(tmp_path / "diverged/checkpoints")["best.score"] > -np.inf


@pytest.mark.slow
def test_agent_experiment_equals_train_and_evaluate(tmp_path):
    bandit = rl.Environment(
        sample_task=lambda key: jax.random.uniform(key, (2,)),
        reset=lambda key, odds: ((), jnp.ones(1)),
        step=lambda key, odds, state, arm: (state, jnp.ones(1), odds[arm], False),
        horizon=2,
    )
    agent, optimizer = rl.Agent(bandit, rl.categorical_policy(2, [4]), rollouts=4), optax.sgd(0.1)
    arguments = {"name": "bandit", "steps": 2, "meta_batch": 2, "episodes": 4, "validations": 0}
    params, _, result = metajax.experiment(tmp_path, agent, optimizer, **arguments)
    assert_trees_equal(params, rl.train(agent, optimizer, steps=2, meta_batch=2).params)
    assert result["returns"] == rl.evaluate(agent, params, tasks=4).curve
    assert metajax.experiment(tmp_path, agent, optimizer=optimizer, **arguments).result == result
    with pytest.raises(InputError, match="holds a different run"):
        metajax.experiment(tmp_path, agent, optax.sgd(0.2), **arguments)


@pytest.mark.parametrize("convert_path", [str, Path])
def test_url_is_refused(convert_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Expected a local path; got the URL gs:/"):
        run_experiment(convert_path("gs://bucket/run"))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format-1-library", "format-2-library"])
def test_stored_library_run_opens_and_continues(tmp_path, monkeypatch, name):
    simulate_other_release(monkeypatch)
    directory = shutil.copytree(Path(__file__).parent / "stored" / name, tmp_path / "run")
    assert run_experiment(directory).result == json.loads((directory / "result.json").read_text())
    assert not (directory / "result.1.json").exists()
    with pytest.raises(InputError, match="the tasks or the metric changed"):
        run_experiment(directory, make_learner(0.27))
    params, _, result = run_experiment(directory, steps=40)
    assert_trees_close(params, run_experiment(tmp_path / "long", steps=40).params)
    assert (result["format"], len(RunDirectory(directory).read_records())) == (2, 4)
