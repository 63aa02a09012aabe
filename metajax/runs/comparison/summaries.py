"""Reads run directories and sweep members into the one form that a comparison uses."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from metajax.registry.catalog import DATASETS
from metajax.registry.config import Config, parse_stored_config
from metajax.registry.run_options import RunOptions
from metajax.runs import schema
from metajax.runs.run_directory import DIVERGED_FILE, METADATA_FILE, RESULT_FILE, RunDirectory
from metajax.runs.sweep import OUTCOME_DEFAULTS
from metajax.runs.user_experiments import STORED_DEFAULTS
from metajax.training.scores import HIGHER_IS_BETTER
from metajax.types import InputError, JsonObject

type Setting = bool | int | float | str | None
type Settings = dict[str, Setting]
type Status = Literal["finished", "diverged", "unfinished"]
type RunSource = str | os.PathLike[str] | Mapping[str, Any]
"""A run directory, a directory of runs, or a member that `run_sweep` returned."""

# The keys of a sweep member that are not grid values.
_MEMBER_RESULT_KEYS = ("seed", *OUTCOME_DEFAULTS)
# Where `preprocessing` changes the inputs, their checksum differs.
_OMITTED_SETTINGS = ("seed", "preprocessing", "higher_is_better")


class Metric(NamedTuple):
    """A score's name. A user's metric has no unit, and a direction only if the user stated it."""

    name: str
    is_custom: bool
    higher_is_better: bool | None

    @property
    def scale(self) -> int:
        """The factor from a stored score to a displayed one."""
        return 100 if self.name == "accuracy" and not self.is_custom else 1

    @property
    def label(self) -> str:
        """The name, with its unit."""
        return self.name if self.scale == 1 else f"{self.name} (%)"


class RunSummary(NamedTuple):
    """One run's identity and final score.

    Attributes:
        directory: `None` for a sweep member in memory.
        settings: the settings that the run uses, except its seed.
        digests: identifiers of the data and the code, which are equal for the seeds of one row.
        origin: identifies the initial or the tested model, which can depend on the seed.
        episode_scores: `(episodes,)`, with NaN for a diverged episode.
        episode_groups: `(episodes,)`, if the episodes of a group are correlated.
    """

    directory: Path | None
    settings: Settings
    seed: Setting
    status: Status
    digests: Settings
    origin: str = ""
    metric: Metric | None = None
    transductive: bool | None = None
    score: float = math.nan
    ci95: float = math.nan
    diverged_count: int = 0
    episode_scores: np.ndarray | None = None
    episode_groups: np.ndarray | None = None


def _convert_setting(value: object) -> Setting:
    """Returns a scalar that equals itself. A function or another object becomes its name."""
    if getattr(value, "shape", None) == ():
        array = np.asarray(value)
        # The shortest decimal form, so that a float32 0.1 is 0.1.
        value = float(str(array[()])) if array.dtype.kind == "f" else array.item()
    if isinstance(value, bool | int | float | str | None):
        return value if value == value else "nan"
    return getattr(value, "__name__", None) or repr(value)


def _create_metric(name: str, is_custom: bool, higher_is_better: bool | None = None) -> Metric:
    return Metric(name, is_custom, higher_is_better if is_custom else HIGHER_IS_BETTER.get(name))


def _extract_settings(path: Path, metadata: JsonObject) -> Settings:
    experiment, config = metadata["experiment"], metadata["config"]
    omitted_names = set(_OMITTED_SETTINGS)
    if experiment in DATASETS:
        with schema.report_damage(path):
            omitted_names |= parse_stored_config(config, experiment).list_unused_names(experiment)
        config = Config.get_legacy_values() | config
    elif experiment == schema.RL_EXPERIMENT:
        config = RunOptions.get_legacy_values() | config
    else:
        config = config | STORED_DEFAULTS | config  # The run's own order of keys comes first.
    settings = {name: value for name, value in config.items() if name not in omitted_names}
    # A user's own setting may be named "experiment".
    return {"experiment": experiment} | {k: _convert_setting(v) for k, v in settings.items()}


def _find_entry(data: JsonObject, prefix: str) -> Setting:
    """Returns the entry of `data` whose key continues with the releases that computed it."""
    return _convert_setting(next((data[key] for key in data if key.startswith(prefix)), None))


def _read_run(directory: Path) -> RunSummary:
    run_directory = RunDirectory(directory)
    metadata = run_directory.read_metadata()
    result = run_directory.read_json(RESULT_FILE)
    data, config = (result or metadata)["data"], (result or metadata)["config"]
    digests = {
        "data": data.get("crc32", data.get("data_checksum")),
        "tables": data.get("table_crc32"),
        "program": _find_entry(data, "program"),
        "test": result and result.get("test_checksum"),
    }
    summary = RunSummary(
        directory,
        _extract_settings(
            directory / (RESULT_FILE if result else METADATA_FILE), result or metadata
        ),
        config["seed"],
        "diverged" if result or run_directory.read_json(DIVERGED_FILE) else "unfinished",
        {name: _convert_setting(value) for name, value in digests.items() if value is not None},
        origin=f"{_find_entry(data, 'start')} {bool(data.get('from_run'))}",
    )
    if result is None:
        return summary
    score_key = next(key for key in schema.SCORE_KEYS if key in result)
    score, ci95 = (schema.get_final_value(result[key]) for key in (score_key, "ci95"))
    if math.isnan(score):
        return summary
    name = result["metric"] if score_key == "scores" else score_key.replace("returns", "return")
    is_custom = score_key == "scores" and (name != "loss" or bool(config.get("metric")))
    metric = _create_metric(name, is_custom, config.get("higher_is_better"))
    with schema.report_damage(directory / RESULT_FILE):
        return _add_scores(summary, metric, result | {"score": score, "ci95": ci95})


def _add_scores(summary: RunSummary, metric: Metric, result: Mapping[str, Any]) -> RunSummary:
    """Returns a finished run's summary, or raises `ValueError` for an invalid entry."""
    schema.check_fields(dict(result), {"diverged_episodes": schema.COUNT}, required=False)
    scores, groups = (
        None if result.get(key) is None else np.array(result[key]).ravel()
        for key in ("episode_scores", "episode_groups")
    )
    shape = None if scores is None else scores.shape
    if groups is not None and (groups.shape != shape or groups.dtype.kind not in "iu"):
        raise ValueError("expected an integer in 'episode_groups' for each of 'episode_scores'.")
    return summary._replace(
        status="finished",
        metric=metric,
        transductive=result.get("transductive") if summary.directory else None,
        score=float(result["score"]),
        ci95=float(result.get("ci95", math.nan)),
        diverged_count=result.get("diverged_episodes", 0),
        episode_scores=None if scores is None else scores.astype(float),
        episode_groups=groups,
    )


def _read_member(member: Mapping[str, Any]) -> RunSummary:
    settings = {k: _convert_setting(v) for k, v in member.items() if k not in _MEMBER_RESULT_KEYS}
    digests = {"test": member.get("test_checksum"), "sweep": member.get("sweep_id")}
    higher_is_better = member.get("higher_is_better")
    name = str(member.get("metric") or "score")
    # The name alone can be that of a user's function.
    is_custom = (name, higher_is_better) not in HIGHER_IS_BETTER.items()
    metric = Metric(name, is_custom, higher_is_better)
    try:
        seed, score = _convert_setting(member["seed"]), float(np.array(member["score"], float))
        summary = RunSummary(
            None, settings, seed, "diverged", {k: v for k, v in digests.items() if v}
        )
        summary = _add_scores(summary, metric, member) if math.isfinite(score) else summary
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            "Expected each dict in runs to have a seed and a numeric score, as run_sweep "
            f"returns them; got {member!r:.200}."
        ) from error
    if member.get("run_dir") and Path(member["run_dir"], METADATA_FILE).exists():
        stored = _read_run(Path(member["run_dir"]).resolve())
        # The run can have continued since the sweep returned.
        if np.array_equal(stored.score, summary.score, equal_nan=True):
            return stored._replace(settings=settings | stored.settings)
    return summary


def _find_run_directories(path: Path) -> Iterator[Path]:
    for directory, subdirectory_names, file_names in path.walk(on_error=_raise_unless_file):
        if METADATA_FILE in file_names:
            subdirectory_names.clear()
            yield directory
        else:
            # `walk` lists a link to a directory as a file. Only links to runs are followed.
            links = (directory / name for name in file_names)
            yield from (link.resolve() for link in links if (link / METADATA_FILE).exists())


def _raise_unless_file(error: OSError) -> None:
    if not isinstance(error, NotADirectoryError):
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")


def read_summaries(sources: RunSource | Iterable[RunSource]) -> list[RunSummary]:
    """Reads every run once, in an order that does not depend on the order of `sources`."""
    if isinstance(sources, str | os.PathLike | Mapping) or not isinstance(sources, Iterable):
        sources = [sources]
    directories: set[Path] = set()
    members, skipped_paths = {}, []
    for source in sources:
        if isinstance(source, Mapping):
            members[id(source)] = source
        elif isinstance(source, str | os.PathLike):
            found = set(_find_run_directories(RunDirectory(os.fspath(source)).path.resolve()))
            directories |= found
            if not found:
                skipped_paths.append(os.fspath(source))
        else:
            raise InputError(
                f"Expected paths or the dicts of run_sweep as runs; got {source!r:.100}."
            )
    skipped_list = ", ".join(sorted(skipped_paths))
    if not directories and not members:
        raise InputError(
            f"Expected a run directory, which has a {METADATA_FILE}, or a directory of them; "
            f"got {skipped_list or 'no runs'}."
        )
    if skipped_paths:  # A glob can match other files.
        logging.getLogger(__name__).warning("Skipped, with no run in them: %s", skipped_list)
    summaries = [*map(_read_run, directories), *map(_read_member, members.values())]
    unique_summaries = {run.directory or index: run for index, run in enumerate(summaries)}
    return sorted(
        unique_summaries.values(),
        key=lambda run: repr((run.directory, run.settings, run.seed, run.digests, run.score)),
    )
