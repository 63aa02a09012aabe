"""The run directory: its metadata, lock, log and result. docs/runs.md gives the format."""

import contextlib
import itertools
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, Self

from metajax.output_files import TEMPORARY_SUFFIX, check_local_path, write_atomically
from metajax.runs import fingerprint, schema
from metajax.runs.job import RunMetadata
from metajax.types import InputError, JsonObject

METADATA_FILE, RESULT_FILE, DIVERGED_FILE = "run.json", "result.json", "diverged.json"
PROGRAM_CHANGE = "the learner, the optimiser, the tasks or the metric changed"
_LOCK_FILE = ".lock"
_PARSERS = {
    METADATA_FILE: schema.parse_metadata,
    RESULT_FILE: schema.parse_result,
    DIVERGED_FILE: schema.parse_divergence,
}
_TEMPORARY_FILE_PATTERNS = (f".*{TEMPORARY_SUFFIX}", f"{METADATA_FILE}{TEMPORARY_SUFFIX}")


def _convert_to_json(value: Any) -> Any:
    """Replaces tuples by lists, and NaN and infinity, which JSON lacks, by `None`."""
    if isinstance(value, dict):
        return {name: _convert_to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _flatten_metadata(metadata: JsonObject) -> JsonObject:
    prefix = "" if metadata["experiment"] == schema.LIBRARY_EXPERIMENT else "--"
    settings = {prefix + name: value for name, value in metadata["config"].items()}
    return {"the experiment": metadata["experiment"], **metadata["data"], **settings}


def _describe_change(name: str, stored_value: object, new_value: object) -> str:
    if name.startswith(("program", "start", "table_crc32")):
        return PROGRAM_CHANGE
    if name == "frozen_sha256":
        return "the values of the frozen parameters changed"
    if name == "warm_start_checksum":
        return "the weights from --warm_start changed, or that flag was added or removed"
    if name.endswith("_tasks_crc32"):
        return (
            f"the {name.split('_')[0]} iterable yields other tasks (create it anew, with the same "
            "seed)"
        )
    if name in ("split", "crc32", "train_digests"):
        return f"the {name} of the data changed"
    return f"{name} was {stored_value}, now {new_value}"


def _list_changes(stored: JsonObject, expected: JsonObject) -> list[str]:
    """Describes each difference. Entries of `data` that an older run lacks are no difference."""
    stored_values, values = _flatten_metadata(stored), _flatten_metadata(expected)
    stored_probe, probe = stored_values.pop("probe", None), values.pop("probe", None)
    changes = [
        _describe_change(name, stored_values[name], value)
        for name, value in values.items()
        if stored_values.get(name, value) != value
    ]
    has_user_code = stored["experiment"] == expected["experiment"] == schema.LIBRARY_EXPERIMENT
    if has_user_code and not fingerprint.is_program_comparable(stored["data"], expected["data"]):
        if probe is None:
            changes.append("it was made under other releases, so its code cannot be compared")
        elif stored_probe and not fingerprint.is_same_probe(stored_probe, probe):
            changes.append(PROGRAM_CHANGE)
    return list(dict.fromkeys(changes))


class RunDirectory:
    """The files of one run."""

    def __init__(self, path: str | Path) -> None:
        check_local_path(path)
        self.path = Path(path).expanduser()
        self.checkpoint_directory = self.path / "checkpoints"
        self.pretraining_directory = self.path / "pretraining"
        self.log_path = self.path / "metrics.jsonl"

    @classmethod
    def create_unique(cls, name: str) -> Self:
        """Creates a directory under `runs/` whose name no other run has."""
        Path("runs").mkdir(exist_ok=True)
        prefix = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-"
        return cls(Path("runs", Path(tempfile.mkdtemp(prefix=prefix, dir="runs")).name))

    def read_json(self, file_name: str) -> JsonObject | None:
        """Reads and validates one of the JSON files; returns `None` if it does not exist."""
        path = self.path / file_name
        try:
            return _PARSERS[file_name](path, path.read_bytes())
        except FileNotFoundError:
            return None

    def write_json(self, file_name: str, content: JsonObject) -> None:
        """Writes a JSON file atomically, with the format version."""
        text = json.dumps(_convert_to_json({**content, "format": schema.FORMAT}), indent=1)
        with write_atomically(self.path / file_name) as file:
            file.write(text.encode())

    def read_metadata(self) -> JsonObject:
        """Returns the run's `experiment`, `config` and `data`."""
        metadata = self.read_json(METADATA_FILE)
        if metadata is None:
            raise InputError(f"{self.path} is not a run directory: it has no {METADATA_FILE}.")
        return metadata

    @contextlib.contextmanager
    def claim(self, metadata: RunMetadata) -> Iterator[None]:
        """Locks the directory for a job, if it is empty or holds a run with equal `metadata`.

        A run with fewer `steps` is reopened. A finished run needs no lock, and can be read-only.
        """
        import filelock

        if self.is_finished(metadata):
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        paths = self.path.iterdir()
        names = {path.name for path in paths if not any(map(path.match, _TEMPORARY_FILE_PATTERNS))}
        if METADATA_FILE not in names and (other_names := names - {_LOCK_FILE}):
            raise InputError(
                f"{self.path} holds files but no run, such as {min(other_names)!r}. Expected a "
                "new or empty directory."
            )
        try:
            lock = filelock.FileLock(self.path / _LOCK_FILE).acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"Another job is running in {self.path}.") from error
        with lock:
            if not self.is_finished(metadata):  # Another job may have finished it meanwhile.
                self.reopen(metadata)
            yield

    def reopen(self, metadata: RunMetadata) -> None:
        """Marks the run as unfinished, in the current format. An earlier result is renamed."""
        if (self.path / RESULT_FILE).exists():
            paths = (self.path / f"result.{index}.json" for index in itertools.count(1))
            (self.path / RESULT_FILE).rename(next(path for path in paths if not path.exists()))
        (self.path / DIVERGED_FILE).unlink(missing_ok=True)
        self.write_json(METADATA_FILE, metadata.to_json())

    def is_finished(self, metadata: RunMetadata) -> bool:
        """Returns whether the run has the result for `metadata`; raises if it is another run."""
        if (stored := self.read_json(METADATA_FILE)) is None:
            return False
        expected = _convert_to_json(metadata.to_json())
        unused_values = {name: expected["config"][name] for name in metadata.unused_names}
        config = stored["config"] = metadata.stored_defaults | stored["config"] | unused_values
        with schema.report_damage(self.path / METADATA_FILE):
            if "steps" in expected["config"]:
                schema.check_fields(config, {"steps": schema.COUNT})
            if expected["experiment"] != schema.LIBRARY_EXPERIMENT:  # It has no user settings.
                schema.check_fields(config, dict.fromkeys(expected["config"], schema.SCALAR))
        if is_extended := config.get("steps", 0) < expected["config"].get("steps", 0):
            config["steps"] = expected["config"]["steps"]
        if changes := _list_changes(stored, expected):
            self.refuse_changes(changes)
        return not is_extended and (self.path / RESULT_FILE).exists()

    def refuse_changes(self, changes: list[str]) -> NoReturn:
        """Raises the `InputError` for a job that differs from the stored run."""
        raise InputError(
            f"{self.path} holds a different run: {'; '.join(changes)}. To resume it, repeat its "
            f"code and the settings in {self.path / METADATA_FILE}; or choose another directory."
        )

    def append_record(self, record: JsonObject) -> None:
        """Appends a line to the log."""
        try:
            with self.log_path.open("a") as file:
                file.write(json.dumps(_convert_to_json(record)) + "\n")
        except OSError as error:  # A failed write has no file name.
            raise OSError(f"Could not write {self.log_path}: {error.strerror}.") from error

    def _iterate_log(self) -> Iterator[tuple[bytes, JsonObject]]:
        """Yields each line and its record, except a last line whose write was interrupted."""
        lines = self.log_path.read_bytes().split(b"\n")[:-1] if self.log_path.exists() else []
        for line_number, line in enumerate(lines, 1):
            location = f"Line {line_number} of {self.log_path}"
            yield line + b"\n", schema.parse_log_record(location, line)

    def truncate_log(self, step: int) -> None:
        """Removes the lines after `step`, which a resumed run writes again."""
        entries = itertools.takewhile(lambda entry: entry[1]["step"] <= step, self._iterate_log())
        byte_count = sum(len(line) for line, _ in entries)
        if self.log_path.exists() and self.log_path.stat().st_size > byte_count:
            os.truncate(self.log_path, byte_count)

    def read_records(self) -> list[JsonObject]:
        """Returns the lines of the log."""
        return [record for _, record in self._iterate_log()]
