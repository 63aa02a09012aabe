"""The one runner, which takes any job to a run directory."""

import logging
import os
import time
from typing import NamedTuple

from metajax.runs import processes
from metajax.runs.job import Evaluation, Job, Model, Pretraining, Training
from metajax.runs.results import assemble_result, has_same_score
from metajax.runs.resumable_loop import BestModel, Monitoring, train_resumably
from metajax.runs.run_directory import RESULT_FILE, RunDirectory
from metajax.training import plots
from metajax.types import InputError, JsonObject


class RunOutput(NamedTuple):
    """What `run_job` returns.

    Attributes:
        model: the tested model, unless the run was finished and no model was needed.
        best: the model with the best validation score, if there is one.
        result: on the primary process, the contents of result.json.
    """

    model: Model | None
    best: BestModel | None
    result: JsonObject


def _write_figures(job: Job, run_directory: RunDirectory, evaluation: Evaluation) -> None:
    if records := run_directory.read_records():
        title = f"{job.metadata.config['algo']}: {job.metadata.experiment}"
        figure = plots.plot_learning_curve(records, title)
        plots.save_figure(figure, run_directory.path / "learning_curve.png")
    if len(evaluation.scores.curve) > 1:
        figure = plots.plot_adaptation_curve(evaluation.scores)
        plots.save_figure(figure, run_directory.path / "adaptation.png")
    for file_name, write_figure in evaluation.figures.items():
        write_figure(run_directory.path / file_name)


def _record_result(
    job: Job, run_directory: RunDirectory, evaluation: Evaluation, result: JsonObject
) -> JsonObject:
    """Writes `result` and the figures, unless the stored result has the same score."""
    if stored_result := run_directory.read_json(RESULT_FILE):
        if has_same_score(stored_result, result):
            return stored_result
        logging.warning(
            "The model in %s now gives %r; its stored result was %r.",
            run_directory.path,
            result["summary"],
            stored_result.get("summary"),
        )
        if not os.access(run_directory.path, os.W_OK):
            return result | run_directory.read_metadata()
        run_directory.reopen(job.metadata)
    run_directory.write_json(RESULT_FILE, result | run_directory.read_metadata())
    _write_figures(job, run_directory, evaluation)
    return run_directory.read_json(RESULT_FILE) or {}


def _run_pretraining(
    job: Job, pretraining: Pretraining, run_directory: RunDirectory, monitoring: Monitoring
) -> Job:
    """Runs or restores `pretraining`, and returns `job` with the training from its model."""
    model, _, result = run_job(
        pretraining.job,
        RunDirectory(run_directory.pretraining_directory),
        monitoring._replace(on_record=None, title="pre-training"),
        needs_model=True,
    )
    assert model is not None
    training = pretraining.make_training(model)
    return job._replace(model_source=training, warm_start_seconds=result.get("seconds"))


def run_job(
    job: Job,
    run_directory: RunDirectory,
    monitoring: Monitoring | None = None,
    *,
    needs_model: bool = False,
    should_retest: bool = False,
    start_time: float | None = None,
) -> RunOutput:
    """Trains or resumes, tests, and writes the result, unless the directory has it already.

    Every process of a job calls this, and only the primary one touches the directory.

    Args:
        needs_model: restore the model even of a finished run.
        should_retest: test even a finished run, because its test may have changed.
        start_time: when the job began, if that was before this call.
    """
    training, rounds = job.model_source, job.options.early_stopping_rounds
    if (
        rounds
        and isinstance(training, Training)
        and not (training.validate and job.options.validations)
    ):
        raise InputError(f"early_stopping_rounds={rounds} requires validation; this run has none.")
    start_time, monitoring = start_time or time.time(), monitoring or Monitoring()
    is_primary = processes.is_primary()
    with processes.enter_on_primary(run_directory.claim(job.metadata)):
        result = (is_primary and run_directory.read_json(RESULT_FILE)) or {}
        should_test = should_retest or not processes.all_reduce_max(bool(result))
        if not (should_test or needs_model):
            return RunOutput(None, None, result)
        if job.pretraining:
            pretraining_start_time = time.time()
            job = _run_pretraining(job, job.pretraining, run_directory, monitoring)
            start_time += time.time() - pretraining_start_time  # It has its own `seconds`.
        if isinstance(job.model_source, Model):
            model, best = job.model_source, None
        else:
            model, best = train_resumably(run_directory, job.options, job.model_source, monitoring)
        if should_test:
            evaluation = job.evaluate(model)
            if is_primary:
                records, seconds = run_directory.read_records(), time.time() - start_time
                result = assemble_result(job, evaluation, records, seconds, best)
                result = _record_result(job, run_directory, evaluation, result)
    return RunOutput(model, best, result)
