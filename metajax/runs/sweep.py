"""`run_sweep`: training and testing a grid of settings and seeds, in memory or stored."""

import itertools
import logging
import numbers
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metajax import outer_loop, placement
from metajax.network_losses import AnyLoss
from metajax.registry.run_options import RunOptions
from metajax.runs import fingerprint, sweep_store
from metajax.runs.run_directory import METADATA_FILE, RunDirectory
from metajax.runs.schema import SCORE_KEYS, get_final_value
from metajax.runs.sweep_store import StoredMember
from metajax.training import sweep_grid
from metajax.training.loop import DivergedError
from metajax.training.sweep import GroupProgram, Member, MemberUpdate, SweepOptions
from metajax.training.sweep_pretrained import SharedArrays
from metajax.types import InputError, JsonObject, Sampler

OUTCOME_DEFAULTS: JsonObject = {
    "score": np.nan,
    "ci95": np.nan,
    "metric": None,
    "metrics": None,
    "higher_is_better": None,
    "diverged": True,
    "diverged_episodes": 0,
    "episode_scores": None,
    "episode_groups": None,
    "test_checksum": None,
    "model": None,
    "run_dir": None,
    "sweep_id": None,
}
_RESERVED_NAMES = ("seed", "steps", "meta_batch", *OUTCOME_DEFAULTS)

type ProgressFn = Callable[[Member, int | None], None]
"""Receives the step that a member has reached, or `None` if it diverged."""


class SweepResult(dict[str, Any]):
    """One member's grid values, seed and outcome. `run_sweep` lists the keys."""

    @property
    def settings(self) -> sweep_grid.GridValues:
        """The member's grid values."""
        return {name: value for name, value in self.items() if name not in _RESERVED_NAMES}

    def __repr__(self) -> str:
        items = [f"{name!r}: {value!r}" for name, value in self.settings.items()]
        items += [f"'seed': {self.get('seed')}"]
        items += [f"{name!r}: {self[name]:.4g}" for name in ("score", "ci95") if name in self]
        flags = ("diverged", "diverged_episodes")
        items += [f"{name!r}: {self[name]}" for name in flags if self.get(name)]
        return f"{{{', '.join(items)}, ...}}"


def _make_result(member: Member, options: SweepOptions, **outcome: Any) -> SweepResult:
    result = SweepResult(
        member.point.values,
        seed=member.seed,
        steps=options.steps,
        meta_batch=options.meta_batch,
        **OUTCOME_DEFAULTS | outcome,
    )
    if (scores := result["episode_scores"]) is not None:
        result["diverged_episodes"] = int((~np.isfinite(scores)).sum())
        result["diverged"] = result["diverged_episodes"] == len(scores)
        result["test_checksum"] = options.test_checksum
        is_accuracy = result["metric"] == "accuracy"
        result["higher_is_better"] = options.higher_is_better if options.metric else is_accuracy
    return result


def _report_update(update: MemberUpdate, report_step: ProgressFn) -> None:
    member, outcome = update.member, update.outcome
    if isinstance(outcome, DivergedError):
        logging.warning("%s, seed %d diverged: %s", member.point.values, member.seed, outcome)
    report_step(member, None if isinstance(outcome, DivergedError) else outcome["step"])


def _run_in_memory(
    program: GroupProgram, report_step: ProgressFn
) -> Iterator[tuple[Member, SweepResult]]:
    options = program.options
    for members in itertools.batched(program.members, program.chunk_size):
        calls = program.train(members, [program.init_state(member) for member in members])
        histories: dict[int, list[JsonObject]] = {member.position: [] for member in members}
        for update in itertools.chain.from_iterable(calls):
            _report_update(update, report_step)
            member, record = update.member, update.outcome
            if isinstance(record, DivergedError):
                yield member, _make_result(member, options)
                continue
            histories[member.position].append(record)
            if record["step"] == options.steps:
                model = update.fetch_state()._replace(history=tuple(histories[member.position]))
                scores = program.evaluate(member, *model[:2], transductive=options.transductive)
                yield (
                    member,
                    _make_result(
                        member,
                        options,
                        score=scores.mean,
                        ci95=scores.ci95,
                        metric=scores.metric,
                        metrics={
                            name: {"score": entry.mean, "ci95": entry.ci95}
                            for name, entry in scores.metrics.items()
                        },
                        episode_scores=scores.values[:, -1],
                        episode_groups=scores.groups,
                        model=model,
                    ),
                )


def _open_runs(root: Path, name: str, program: GroupProgram) -> list[StoredMember]:
    options, runs = program.options, []
    for _, same_point_members in itertools.groupby(program.members, lambda m: m.point.indices):
        members = list(same_point_members)
        data = fingerprint.compute_fingerprint(
            *members[0].point.method,
            options.metric,
            program.init_state(members[0]),
            [options.sampler, options.test],
            options.transductive,
        )
        runs += [StoredMember(root, name, program, member, data) for member in members]
    return runs


def _read_result(run: StoredMember) -> SweepResult:
    if run.has_diverged:
        return _make_result(run.member, run.program.options, run_dir=run.directory.path)
    train_state = run.restore_state()
    if train_state.step != run.options.steps:
        raise InputError(
            f"Expected a checkpoint of step {run.options.steps} in {run.directory.path}; got step "
            f"{train_state.step}. Delete that directory to train the member again."
        )
    stored = run.obtain_result(train_state)
    score_key = next(key for key in SCORE_KEYS if key in stored)
    metric = stored.get("metric", score_key)
    curves = stored.get("metrics", {metric: {"scores": stored[score_key], "ci95": stored["ci95"]}})
    metrics = {
        name: {"score": get_final_value(curve["scores"]), "ci95": get_final_value(curve["ci95"])}
        for name, curve in curves.items()
    }
    return _make_result(
        run.member,
        run.program.options,
        score=get_final_value(stored[score_key]),
        ci95=get_final_value(stored["ci95"]),
        metric=metric,
        metrics=metrics,
        episode_scores=np.array(stored["episode_scores"], float),
        episode_groups=np.array(stored["episode_groups"]) if "episode_groups" in stored else None,
        model=train_state._replace(history=tuple(run.directory.read_records())),
        run_dir=run.directory.path,
    )


def _run_stored(
    program: GroupProgram, runs: list[StoredMember], report_step: ProgressFn
) -> Iterator[tuple[Member, SweepResult]]:
    pending_runs = [run for run in runs if not (run.is_finished or run.has_diverged)]
    yield from ((run.member, _read_result(run)) for run in runs if run not in pending_runs)
    if pending_runs:  # The chunk size requires a compilation.
        for chunk in itertools.batched(pending_runs, program.chunk_size):
            sweep_store.train_stored(program, chunk, lambda x: _report_update(x, report_step))
            yield from ((run.member, _read_result(run)) for run in chunk)


def _check_store(root: Path, members: list[Member]) -> None:
    if jax.process_count() > 1:
        raise InputError(f"With run_dir, expected 1 process; got {jax.process_count()}.")
    if (root / METADATA_FILE).exists():
        raise InputError(f"Expected a directory for a sweep as run_dir; {root} holds a single run.")
    names = sorted(map(sweep_store.format_directory_name, members))
    if duplicates := [first for first, second in itertools.pairwise(names) if first == second]:
        raise InputError(
            f"With run_dir, expected grid values with distinct names; got {duplicates[0]} twice. "
            "List strings in the grid, and look them up in build_fn."
        )


@placement.suspend_user_mesh
def run_sweep(
    build_fn: sweep_grid.BuildFn,
    sampler: Sampler,
    *,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: Iterable[int] = (0,),
    steps: int,
    meta_batch: int = 16,
    test: Sampler,
    episodes: int = 600,
    transductive: bool = False,
    metric: AnyLoss | None = None,
    higher_is_better: bool | None = None,
    run_dir: str | Path | None = None,
    name: str = "sweep",
    progress: bool = True,
) -> list[SweepResult]:
    """Trains and tests every combination of grid values and seeds, vectorised with `vmap`.

    Each member has the tasks, initial parameters and test episodes of its own `train` and
    `evaluate` calls. Members that differ only in floats and seeds share one compiled program.

    Args:
        build_fn: `build_fn(**values) -> (learner, optimizer)`. It is called several times, with
            Python values and with traced floats, so it must be a pure function.
        sampler: `key -> Task`, for training; not an iterable of tasks.
        grid: the values of each argument of `build_fn`.
        seeds: each one trains every combination, as `seed` does in `train`.
        steps: the number of outer steps.
        meta_batch: tasks per step.
        test: `key -> Task`, for the scores. To choose settings, pass validation tasks.
        episodes: as in `evaluate`, as are `transductive` and `metric`.
        higher_is_better: the direction of `metric`, for `compare`.
        run_dir: stores each member as a run in a subdirectory. A repeated call resumes, trains
            only new members, and refuses stored ones whose code or data changed.
        name: the stored runs' name in `metajax compare`, unless the grid has `algo`.
        progress: show a progress bar.

    Returns:
        A dict for each member, in the grid's order with seeds varying fastest. It has the grid
        values, `seed`, the mean `score` and its `ci95`, `(episodes,)` `episode_scores`, and the
        final `TrainState` as `model`. If `diverged` is true, `score` is NaN. `compare` reads
        the list, and docs/sweeps.md describes the other keys.

    Examples:
        One outer step moves the weight from 0 to `4 * rate`, and the optimal weight is 2:

        >>> import jax.numpy as jnp, optax, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.float32(0))
        >>> batch = metajax.Batch(jnp.ones(2), jnp.full(2, 2.0))
        >>> sampler = lambda key: metajax.Task(batch, batch)
        >>> build_fn = lambda rate: (metajax.maml(network, inner_steps=0), optax.sgd(rate))
        >>> results = metajax.run_sweep(
        ...     build_fn, sampler, grid={"rate": [0.25, 0.5]}, steps=1, test=sampler, progress=False
        ... )
        >>> [(result["rate"], result["seed"], result["score"]) for result in results]
        [(0.25, 0, 1.0), (0.5, 0, 0.0)]
    """
    from tqdm import tqdm

    grid = {} if grid is None else grid
    if not isinstance(grid, Mapping) or not all(isinstance(key, str) for key in grid):
        raise InputError(f"Expected grid to map argument names to lists of values; got {grid!r}.")
    if reserved_names := [key for key in grid if key in _RESERVED_NAMES]:
        raise InputError(f"Expected grid names other than {_RESERVED_NAMES}; got {reserved_names}.")
    seeds = sweep_grid.list_values("seeds", seeds)
    if not (isinstance(steps, numbers.Integral) and steps >= 1):
        raise InputError(f"Expected an integer steps >= 1; got {steps=}.")
    steps, meta_batch, episodes = int(steps), int(meta_batch), int(episodes)
    for seed in seeds:  # Validates the ranges.
        RunOptions(seed=seed, steps=steps, meta_batch=meta_batch, eval_episodes=episodes)
    for parameter_name, source in {"sampler": sampler, "test": test}.items():
        if not callable(source):
            raise InputError(
                f"run_sweep expects a function of a key as {parameter_name}, because its members "
                f"draw tasks in one compiled program; got a {type(source).__name__}. For an "
                "iterable of tasks, call metajax.experiment for each setting."
            )
    sampler, test = map(outer_loop.replicate_sampler, (sampler, test))
    tasks = [outer_loop.trace_example_task(source) for source in (sampler, test)]
    checksum = fingerprint.compute_test_checksum(test, episodes)
    options = SweepOptions(
        sampler, test, steps, meta_batch, episodes, transductive, metric, higher_is_better, checksum
    )
    points = sweep_grid.expand_grid(build_fn, grid)
    members = [Member(i, *pair) for i, pair in enumerate(itertools.product(points, seeds))]
    root = None if run_dir is None else RunDirectory(run_dir).path
    if root:
        _check_store(root, members)
    programs, shared_arrays = [], SharedArrays()
    for group in sweep_grid.group_points(build_fn, points, *tasks):
        outer_loop.check_global_labels(group.points[0].method[0], sampler)
        indices = [point.indices for point in group.points]
        group_members = [member for member in members if member.point.indices in indices]
        programs.append(GroupProgram(group, group_members, options, shared_arrays))
    # Every stored member is checked before any training.
    stored_runs = [_open_runs(root, name, program) if root else [] for program in programs]
    if root:
        sweep_store.check_other_members(root, [run for runs in stored_runs for run in runs])
    results, step_counts = {}, [0] * len(members)
    with tqdm(total=len(members) * steps, unit="step", disable=not progress) as progress_bar:

        def report_step(member: Member, step: int | None) -> None:
            progress_bar.update((step or steps) - step_counts[member.position])
            step_counts[member.position] = step or steps

        while programs:  # Popping a group frees its compiled programs.
            program, runs = programs.pop(0), stored_runs.pop(0)
            outcomes = (
                _run_stored(program, runs, report_step)
                if root
                else _run_in_memory(program, report_step)
            )
            for member, result in outcomes:
                results[member.position] = result
                report_step(member, steps)
    # In memory nothing identifies the code, so `compare` must not merge the seeds of two calls.
    sweep_id = uuid.uuid4().hex
    return [SweepResult(results[member.position], sweep_id=sweep_id) for member in members]
