"""The run directory of one member of a stored sweep."""

import contextlib
import functools
import hashlib
import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from metajax.registry.options import Value
from metajax.registry.run_options import RunOptions
from metajax.runs import checkpoints, fingerprint, resumable_loop, user_experiments
from metajax.runs.job import Evaluation, Job, Model, RunMetadata, Training, make_evaluation
from metajax.runs.run_directory import DIVERGED_FILE, METADATA_FILE, PROGRAM_CHANGE, RunDirectory
from metajax.runs.runner import run_job
from metajax.train_state import TrainState
from metajax.training.loop import DivergedError
from metajax.training.sweep import GroupProgram, Member, MemberUpdate
from metajax.training.sweep_grid import GridValues
from metajax.types import InputError, JsonObject

_MAX_NAME_LENGTH = 120


def _convert_to_setting(name: str, value: Any) -> Value | None:
    """Returns a JSON scalar that identifies a grid value in any process."""
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    text = getattr(value, "__name__", None) or repr(value)
    if " at 0x" in text:
        raise InputError(
            f"With run_dir, expected each value of grid[{name!r}] to have a stable repr; got a "
            f"{type(value).__name__}. List strings in the grid, and look them up in build_fn."
        )
    return text


def convert_to_settings(values: GridValues) -> dict[str, Value | None]:
    """Returns grid values as run.json's `config` stores them."""
    return {name: _convert_to_setting(name, value) for name, value in values.items()}


def format_directory_name(member: Member) -> str:
    """Returns a name such as `inner_lr=0.01,seed=0`, with a hash if it had to be simplified."""
    settings = [*sorted(convert_to_settings(member.point.values).items()), ("seed", member.seed)]
    text = ",".join(f"{name}={value!r}" for name, value in settings)
    name = re.sub(r"[^\w=,.+-]", "", text, flags=re.ASCII)[:_MAX_NAME_LENGTH]
    return name if name == text else f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


class StoredMember:
    """A member's run. Creating one writes nothing, and raises if the directory has another run.

    Attributes:
        has_diverged: the directory records that this training diverges.
    """

    def __init__(
        self, root: Path, name: str, program: GroupProgram, member: Member, data: JsonObject
    ) -> None:
        self.program, self.member, options = program, member, program.options
        self.directory = RunDirectory(root / format_directory_name(member))
        self.options = RunOptions(
            seed=member.seed,
            steps=options.steps,
            meta_batch=options.meta_batch,
            eval_episodes=options.episodes,
        )
        initial_state = program.init_state(member)
        training = Training(
            lambda: initial_state, functools.partial(program.run_single_step, member)
        )
        data = data | fingerprint.describe_program(None, initial_state)
        plan = user_experiments.ExperimentPlan(training, self._evaluate_model, data)
        data, self._is_comparable = user_experiments.identify_training(plan, self.directory)
        settings = convert_to_settings(member.point.values)
        self.metadata: RunMetadata = user_experiments.make_library_metadata(
            str(settings.pop("algo", name)),
            self.options,
            data,
            settings,
            transductive=options.transductive,
            metric=options.metric,
            higher_is_better=options.higher_is_better,
        )
        self.is_finished = self.directory.is_finished(self.metadata)
        self.has_diverged = (
            self.directory.read_json(DIVERGED_FILE) is not None
            and self.directory.read_metadata()["config"]["steps"] == options.steps
        )
        self._start_time = time.time()

    def restore_state(self) -> TrainState:
        """Returns the latest checkpoint's state, or the initial one, in host memory."""
        self._start_time = time.time()
        initial_state = self.program.init_state(self.member)
        checkpoint = resumable_loop.restore_checkpoint(self.directory, initial_state)
        return self.program.fetch_state(checkpoint.train)

    def save_state(self, train_state: TrainState) -> None:
        """Adds a checkpoint."""
        checkpoint = resumable_loop.Checkpoint.create(train_state)
        step = int(train_state.step)
        checkpoints.save_checkpoint(self.directory.checkpoint_directory, step, checkpoint)

    def _evaluate_model(self, model: Model) -> Evaluation:
        options = self.program.options
        return make_evaluation(
            lambda mode: self.program.evaluate(self.member, *model, transductive=mode),
            options.transductive,
            options.metric,
            options.test_checksum,
        )

    def obtain_result(self, train_state: TrainState) -> JsonObject:
        """Returns result.json, after testing the final `train_state` unless that is stored."""
        job = Job(self.metadata, self.options, Model(*train_state[:2]), self._evaluate_model)
        return run_job(
            job, self.directory, should_retest=not self._is_comparable, start_time=self._start_time
        ).result


def check_other_members(root: Path, runs: Sequence[StoredMember]) -> None:
    """Raises `InputError` unless the members in `root` are known to have the code of `runs`."""
    directories = [RunDirectory(path.parent) for path in sorted(root.glob(f"*/{METADATA_FILE}"))]
    names = {run.metadata.config["algo"] for run in runs}
    stored_members = [(each, each.read_metadata()) for each in directories]
    stored_members = [pair for pair in stored_members if pair[1]["config"]["algo"] in names]
    has_comparison = False
    for run in {repr(run.member.point.indices): run for run in runs}.values():
        values, data = convert_to_settings(run.member.point.values), run.metadata.data
        for directory, stored in stored_members:
            if values.items() <= stored["config"].items():
                has_comparison = True
                keys = [key for key in data if key.startswith(("program", "crc32", "table_crc32"))]
                if any(stored["data"].get(key, data[key]) != data[key] for key in keys):
                    directory.refuse_changes([PROGRAM_CHANGE])
    if stored_members and not has_comparison:
        raise InputError(
            f"{root} has members of another grid, so their code cannot be compared. Keep the "
            f"values of one, such as {stored_members[0][0].path.name}, or use another run_dir."
        )


def train_stored(
    program: GroupProgram, runs: Sequence[StoredMember], on_update: Callable[[MemberUpdate], None]
) -> None:
    """Trains one chunk from its checkpoints, as `GroupProgram.train` does, with logs and saves.

    However training ends, the latest states are saved first.
    """
    run_by_position = {run.member.position: run for run in runs}
    unsaved_updates: dict[int, MemberUpdate] = {}

    def save_states() -> float:
        while unsaved_updates:
            position, update = unsaved_updates.popitem()
            run_by_position[position].save_state(update.fetch_state())
        return time.monotonic() + resumable_loop.Monitoring().save_seconds

    with contextlib.ExitStack() as stack:
        for run in runs:
            stack.enter_context(run.directory.claim(run.metadata))
        states = [run.restore_state() for run in runs]
        received_signals = stack.enter_context(resumable_loop.defer_signals())
        stack.callback(save_states)
        step, next_save_time = int(states[0].step), save_states()
        for updates in program.train([run.member for run in runs], states):
            for update in updates:
                run = run_by_position[update.member.position]
                if isinstance(update.outcome, DivergedError):
                    run.directory.write_json(DIVERGED_FILE, {"message": str(update.outcome)})
                    run.has_diverged = True
                    if last_update := unsaved_updates.pop(update.member.position, None):
                        run.save_state(last_update.fetch_state())
                else:
                    run.directory.append_record(update.outcome)
                    step = update.outcome["step"]
                    unsaved_updates[update.member.position] = update
                on_update(update)
            if received_signals:
                break
            if time.monotonic() >= next_save_time:
                next_save_time = save_states()
    if received_signals:
        raise resumable_loop.TrainingInterrupted(max(received_signals), step)
