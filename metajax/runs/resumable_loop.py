"""Training inside a run directory: resuming, logging, validating, saving and stopping."""

import contextlib
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from metajax import placement, trees
from metajax.data.tasks.streams import TaskPosition
from metajax.registry.run_options import RunOptions
from metajax.runs import checkpoints, processes
from metajax.runs.job import Model, Training
from metajax.runs.run_directory import DIVERGED_FILE, RunDirectory
from metajax.train_state import TrainState
from metajax.training.loop import DivergedError, iterate_steps, select_metrics
from metajax.training.scores import Scores
from metajax.types import JsonObject, ModelState, Params

# Seconds between redraws of the progress bar. In a log file, each one adds a line.
_TERMINAL_REFRESH_INTERVAL, _FILE_REFRESH_INTERVAL = 0.5, 30
_TASK_POSITION_NAME = "task_position"


class Monitoring(NamedTuple):
    """How a run is observed. None of it changes the trained model.

    Attributes:
        save_seconds: the interval between checkpoints.
        on_record: receives each line of the log, on the primary process.
        shows_progress: show a progress bar.
        title: the label of that bar.
    """

    save_seconds: float = 120.0
    on_record: Callable[[JsonObject], object] | None = None
    shows_progress: bool = True
    title: str | None = None


class BestModel(NamedTuple):
    """The model with the best validation score.

    Attributes:
        score: the score, negated if lower is better; -inf before any validation.
        step: the step of that validation; 0 if unknown.
        stale_count: the number of validations since the score last improved.
    """

    params: Params
    state: ModelState
    score: np.float32
    step: np.int32 = np.int32(0)
    stale_count: np.int32 = np.int32(0)


class Checkpoint(NamedTuple):
    """The contents of a checkpoint."""

    train: TrainState
    best: BestModel

    @classmethod
    def create(cls, train_state: TrainState) -> "Checkpoint":
        """Returns the checkpoint of a state that has had no validation."""
        best = BestModel(train_state.params, train_state.state, np.float32(-np.inf))
        return cls(train_state, best)


class TrainingInterrupted(KeyboardInterrupt):
    """A signal ended training, after a checkpoint was saved. `except Exception` lets it pass."""

    def __init__(self, signal_number: int, step: int) -> None:
        signal_name = signal.Signals(signal_number).name
        super().__init__(f"Stopped by {signal_name}, and saved at step {step}.")
        self.signal_number = signal_number


def should_use_best(keep: str, best_score: ArrayLike) -> bool:
    """Returns whether `keep` is "best" and a validation has produced a score."""
    if keep == "best" and not np.asarray(best_score) > -np.inf:
        logging.warning("keep is best, but the run has no validation score: taking its last model.")
        return False
    return keep == "best"


def _list_deferrable_signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():  # Only it can set handlers.
        return []
    # `nohup` ignores SIGHUP so that the job continues.
    has_hangup = sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if has_hangup else [])]


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yields a list that collects termination signals, so that they cannot interrupt a step."""
    received_signals: list[int] = []
    with contextlib.ExitStack() as stack:
        for signal_number in _list_deferrable_signals():
            previous_handler = signal.signal(
                signal_number, lambda number, _: received_signals.append(number)
            )
            stack.callback(signal.signal, signal_number, previous_handler)
        yield received_signals


def _decode_position(arrays: checkpoints.Arrays) -> TaskPosition | None:
    encoded_position = arrays.get(_TASK_POSITION_NAME)
    return None if encoded_position is None else TaskPosition.decode(encoded_position)


def read_task_position(run_directory: RunDirectory) -> TaskPosition:
    """Returns the position in the latest checkpoint, or else an iterable's start."""
    arrays = checkpoints.restore_latest(run_directory.checkpoint_directory)
    return _decode_position(arrays or {}) or TaskPosition()


def restore_checkpoint(run_directory: RunDirectory, initial_state: TrainState) -> Checkpoint:
    """Returns the latest checkpoint on all devices, or else `initial_state`; truncates the log."""
    template = Checkpoint.create(initial_state)
    checkpoint, position = trees.unwrap_keys(template), initial_state.task_position
    if processes.is_primary():
        if arrays := checkpoints.restore_latest(run_directory.checkpoint_directory):
            position = _decode_position(arrays)
            # Format 1 counts only the latest consecutive drops, and no validations.
            defaults = {"train.dropped_steps": arrays["train.failures"]}
            defaults |= dict.fromkeys(("best.step", "best.stale_count"), np.zeros((), np.int32))
            checkpoint = checkpoints.fill_template(checkpoint, defaults | arrays)
        run_directory.truncate_log(int(checkpoint.train.step))
    # Every process has the pretrained arrays on its devices already.
    checkpoint = processes.broadcast_from_primary(trees.remove_pretrained(checkpoint)[0])
    key_template, pretrained_arrays = trees.remove_pretrained(template)
    checkpoint = placement.replicate_tree(trees.wrap_keys(checkpoint, key_template))
    train_state, best = trees.insert_pretrained(checkpoint, pretrained_arrays)
    return Checkpoint(train_state._replace(task_position=position), best)


def _update_best(
    best: BestModel, train_state: TrainState, scores: Scores, is_higher_better: bool
) -> BestModel:
    score = np.float32(scores.mean if is_higher_better else -scores.mean)
    # A mean that omits diverged episodes overestimates the model.
    is_valid = not scores.diverged_count
    stale_count = np.int32(0 if is_valid and score > best.score else best.stale_count + 1)
    if is_valid and score >= best.score:
        step = np.int32(int(train_state.step))
        return BestModel(train_state.params, train_state.state, score, step, stale_count)
    return best._replace(stale_count=stale_count)


def _is_validation_due(options: RunOptions, previous_step: int, step: int) -> bool:
    previous_count = previous_step * options.validations // options.steps
    return step * options.validations // options.steps > previous_count


def _train_with_validation(
    checkpoint: Checkpoint, options: RunOptions, training: Training
) -> Iterator[tuple[Checkpoint, JsonObject]]:
    """Yields each log line's checkpoint and record, until the last step or early stopping."""
    (train_state, best), step = checkpoint, int(checkpoint.train.step)
    states = iterate_steps(training.run_step, train_state, options.steps, training.find_fault)
    while step < options.steps and not 0 < options.early_stopping_rounds <= best.stale_count:
        train_state, record = next(states)
        previous_step, step = step, record["step"]
        if training.validate and _is_validation_due(options, previous_step, step):
            scores = training.validate(train_state.params, train_state.state)
            record[f"val_{scores.metric}"] = scores.mean
            if (is_higher_better := training.is_higher_better(scores.metric)) is not None:
                best = _update_best(best, train_state, scores, is_higher_better)
        yield Checkpoint(train_state, best), record


def train_resumably(
    run_directory: RunDirectory, options: RunOptions, training: Training, monitoring: Monitoring
) -> tuple[Model, BestModel | None]:
    """Trains from the latest checkpoint; returns the `options.keep` model, and the best one.

    However training ends, the latest state is saved first.

    Raises:
        TrainingInterrupted: after SIGINT, SIGTERM or SIGHUP.
    """
    from tqdm import tqdm

    checkpoint = restore_checkpoint(run_directory, training.init_state())
    is_primary, last_save_time = processes.is_primary(), time.monotonic()
    step = int(checkpoint.train.step)
    # An untrained model is saved only as the result of a run without steps.
    saved_step = step if options.steps or run_directory.checkpoint_directory.exists() else None

    def save_checkpoint() -> None:
        nonlocal saved_step, last_save_time
        if is_primary and step != saved_step:
            saved_step = step  # Set first, so that a failed write is not repeated.
            tree, position = checkpoint._asdict(), checkpoint.train.task_position
            tree |= {_TASK_POSITION_NAME: position.encode()} if position else {}
            checkpoints.save_checkpoint(run_directory.checkpoint_directory, step, tree)
        last_save_time = time.monotonic()

    progress_bar = tqdm(
        desc=monitoring.title,
        total=options.steps,
        initial=step,
        unit="step",
        mininterval=_TERMINAL_REFRESH_INTERVAL if sys.stderr.isatty() else _FILE_REFRESH_INTERVAL,
        disable=not (is_primary and monitoring.shows_progress) or step == options.steps,
    )
    displayed_metrics: dict[str, float] = {}
    with progress_bar, defer_signals() as received_signals:
        try:
            for next_checkpoint, record in _train_with_validation(checkpoint, options, training):
                if is_primary:
                    run_directory.append_record(record)
                checkpoint, step = next_checkpoint, record["step"]
                if is_primary and monitoring.on_record:
                    monitoring.on_record(dict(record))
                if signal_number := processes.all_reduce_max(max(received_signals, default=0)):
                    raise TrainingInterrupted(signal_number, step)
                if time.monotonic() - last_save_time >= monitoring.save_seconds:
                    save_checkpoint()
                displayed_metrics |= select_metrics(record)
                progress_bar.set_postfix(displayed_metrics, refresh=False)
                progress_bar.update(step - progress_bar.n)
        except DivergedError as error:
            if is_primary:
                run_directory.write_json(DIVERGED_FILE, {"message": str(error)})
            if checkpoint.best.score > -np.inf:
                error.add_note(
                    f"load({str(run_directory.path)!r}, keep='best') has the best model."
                )
            raise
        finally:
            save_checkpoint()
            training.close()
    if signal_number := processes.all_reduce_max(max(received_signals, default=0)):
        raise TrainingInterrupted(signal_number, step)  # It arrived during the last save.
    train_state, best = placement.place_arrays(checkpoint)
    kept = best if should_use_best(options.keep, best.score) else train_state
    return Model(kept.params, kept.state), best if best.score > -np.inf else None
