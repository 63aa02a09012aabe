"""A researcher's own learner and tasks, in run directories."""

import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metajax
from metajax.runs import resumable_loop, run_directory
from tests.support import assert_trees_equal
from tests.test_comparison import read_rows

pytestmark = pytest.mark.core


def make_line_sampler(scale=1.0):
    scales = np.full(1000, scale, np.float32)  # Some JAX versions keep it out of the program.

    def sample_task(key):
        slope, *x = jax.random.normal(key, (9,))
        x = jnp.stack(x)[:, None]
        batch = metajax.Batch(x, jax.random.choice(key, scales) * slope * x)
        return metajax.Task(
            *(jax.tree.map(part, batch) for part in (lambda a: a[:4], lambda a: a[4:]))
        )

    return sample_task


def run_experiment(directory, inner_lr=0.3, outer_lr=0.1, start=3.0, **options):
    learner = metajax.maml(metajax.lift(lambda w, x: x * w, np.float32(start)), inner_lr=inner_lr)
    defaults = {"name": "mine", "test": make_line_sampler(), "steps": 40, "episodes": 50}
    return metajax.experiment(
        directory, learner, make_line_sampler(), optax.sgd(outer_lr), **defaults | options
    )


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return directory, run_experiment(directory)


@pytest.mark.xdist_group("experiment")
@pytest.mark.slow
def test_experiment_learns_resumes_and_compares(finished_run, tmp_path, monkeypatch):
    directory, outcome = finished_run
    assert abs(outcome.params["body"]) < 0.5  # The mean slope is 0.
    append = run_directory.RunDirectory.append_record

    def append_and_interrupt(run, record):
        signal.raise_signal(signal.SIGINT)
        append(run, record)

    with monkeypatch.context() as patch:
        patch.setattr(run_directory.RunDirectory, "append_record", append_and_interrupt)
        with pytest.raises(resumable_loop.TrainingInterrupted, match="step 10"):
            run_experiment(tmp_path / "stopped")
    assert_trees_equal(run_experiment(tmp_path / "stopped").params, outcome.params)

    other = run_experiment(tmp_path / "other", seed=1)
    run_experiment(tmp_path / "edited", seed=2, outer_lr=0.2)
    rows = read_rows([directory, tmp_path / "other", tmp_path / "edited"])
    edited, group = sorted(rows, key=lambda row: row["seeds"])
    assert (edited["seeds"], group["seeds"]) == ("1", "2")
    assert edited["runs"].endswith("edited)")
    assert float(group["mean"]) == np.mean([run.result["mse"][-1] for run in (outcome, other)])
    assert sorted(bool(row["difference_ci95"]) for row in rows) == [False, True]
    with pytest.raises(metajax.InputError, match=r"metajax.load\(path, learner="):
        metajax.load(directory)
    metajax.export(directory, tmp_path / "model.npz")
    learner = metajax.maml(metajax.lift(lambda w, x: x * w, np.float32(0)))
    for path in (directory, tmp_path / "model.npz"):
        _, params, _, config = metajax.load(path, learner=learner)
        assert_trees_equal(params, outcome.params)
        assert (config.algo, config.steps) == ("mine", 40)


@pytest.mark.xdist_group("experiment")
@pytest.mark.parametrize(
    "change",
    [{"inner_lr": 0.31}, {"outer_lr": 0.11}, {"start": 2.0}, {"test": make_line_sampler(2.0)}],
)
def test_changed_code_is_refused_for_finished_run(finished_run, change):
    message = "the learner, the optimiser, the tasks or the metric changed"
    with pytest.raises(metajax.InputError, match=message):
        run_experiment(finished_run[0], **change)


@pytest.mark.xdist_group("experiment")
@pytest.mark.slow
def test_custom_metric_is_scored_compared_and_fingerstdout(finished_run, tmp_path):
    def make_scaled_error(factor):
        def compute_error(outputs, targets):
            return factor * (outputs - targets) ** 2

        return compute_error

    directory, outcome = finished_run
    custom = run_experiment(tmp_path, metric=make_scaled_error(3), val=make_line_sampler())
    np.testing.assert_allclose(custom.result["scores"], 3 * np.array(outcome.result["mse"]), 1e-5)
    means = {row["metric"]: float(row["mean"]) for row in read_rows([directory, tmp_path])}
    assert means == {"mse": outcome.result["mse"][-1], "compute_error": custom.result["scores"][-1]}
    assert metajax.compare(tmp_path).plot().axes[1].get_ylabel() == "validation compute_error"
    with pytest.raises(metajax.InputError, match="or the metric changed"):
        run_experiment(tmp_path, metric=make_scaled_error(2))


@pytest.mark.slow
def test_finished_run_opens_with_another_device_count(finished_run):
    directory, outcome = finished_run
    code = f"""
import jax
jax.config.update("jax_num_cpu_devices", 1)
from tests.test_experiments import run_experiment
print(float(run_experiment({str(directory)!r}).params["body"]))
"""
    stdout = subprocess.check_output([sys.executable, "-c", code])
    assert float(stdout) == float(outcome.params["body"])
