"""Builds the tables and chart of docs/results.md from the runs' `result.json` files."""

from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from metajax.registry.catalog import METHODS
from metajax.training import plots
from metajax.types import JsonObject

type Results = list[JsonObject]
type Table = list[list[str]]


class _RowSettings(NamedTuple):
    algo: str
    ways: int = 5
    shots: int = 1
    preset: str = "default"


# Percentages by (experiment, algo) and (ways, shots). Each paper uses its own split and network.
_PUBLISHED_ACCURACIES: dict[tuple[str, str], dict[tuple[int, int], float]] = {
    ("omniglot", "maml"): {(5, 1): 98.7, (5, 5): 99.9, (20, 1): 95.8},
    ("omniglot", "fomaml"): {(5, 1): 98.3},
    ("omniglot", "reptile"): {(5, 1): 97.68, (5, 5): 99.48, (20, 1): 89.43},
    ("omniglot", "protonet"): {(5, 1): 98.8, (5, 5): 99.7, (20, 1): 96.0},
    ("mini_imagenet", "maml"): {(5, 1): 48.7, (5, 5): 63.1},
    ("mini_imagenet", "fomaml"): {(5, 1): 48.1, (5, 5): 63.2},
    ("mini_imagenet", "reptile"): {(5, 1): 50.0, (5, 5): 66.0},
    ("mini_imagenet", "protonet"): {(5, 1): 49.4, (5, 5): 68.2},
    ("mini_imagenet", "r2d2"): {(5, 1): 51.2, (5, 5): 68.8},
    ("mini_imagenet", "metaoptnet"): {(5, 1): 52.9, (5, 5): 68.8},
    ("mini_imagenet", "pretrain"): {(5, 1): 48.2, (5, 5): 66.4},
    ("cifar_fs", "maml"): {(5, 1): 58.9, (5, 5): 71.5},
    ("cifar_fs", "protonet"): {(5, 1): 55.5, (5, 5): 72.0},
    ("cifar_fs", "r2d2"): {(5, 1): 65.3, (5, 5): 79.4},
    ("cifar_fs", "metaoptnet"): {(5, 1): 72.0, (5, 5): 84.2},
}
_PUBLISHED_RETURNS = {
    ("navigation", "maml"): -11.68,
    ("navigation", "pretrain"): -19.7,
    ("cheetah_dir", "maml"): 293.19,
    ("cheetah_vel", "maml"): -78.6,
    ("ant_dir", "maml"): 499.2,
    ("ant_vel", "maml"): 96.7,
}
_ROWS_BY_EXPERIMENT = {
    "omniglot": [
        *map(_RowSettings, METHODS),
        *(
            _RowSettings(algo, ways, shots)
            for ways, shots in ((5, 5), (20, 1))
            for algo in ("maml", "reptile", "protonet")
        ),
        *(_RowSettings(algo, preset="paper") for algo in ("maml", "fomaml", "reptile")),
        _RowSettings("reptile", shots=5, preset="paper"),
        *(_RowSettings("protonet", ways, preset="paper") for ways in (5, 20)),
    ],
    "mini_imagenet": [
        _RowSettings(algo, shots=shots)
        for shots in (1, 5)
        for algo in ("maml", "fomaml", "reptile", "protonet", "r2d2", "metaoptnet", "pretrain")
    ],
    "cifar_fs": [
        _RowSettings(algo, shots=shots)
        for shots in (1, 5)
        for algo in ("maml", "protonet", "r2d2", "metaoptnet", "pretrain")
    ],
}


def _select_runs(results: Results, experiment: str, **settings: str | int) -> Results:
    return [
        run
        for run in results
        if run["experiment"] == experiment and settings.items() <= run["config"].items()
    ]


def _get_published_accuracy(experiment: str, row: _RowSettings) -> float | None:
    return _PUBLISHED_ACCURACIES.get((experiment, row.algo), {}).get((row.ways, row.shots))


def _compute_mean_accuracy(runs: Results, key_prefix: str = "") -> tuple[float, float]:
    """Computes the accuracy and its 95% confidence interval in per cent, averaged over seeds.

    All seeds use the same test episodes, so averaging does not narrow the interval.
    """
    accuracy, ci95 = (
        100 * fmean(run[key_prefix + key] for run in runs) for key in ("accuracy", "ci95")
    )
    return accuracy, ci95


def _format_accuracy(runs: Results, key_prefix: str = "") -> str:
    accuracy, ci95 = _compute_mean_accuracy(runs, key_prefix)
    return f"{accuracy:.2f} ± {ci95:.2f}"


def _format_max_minutes(runs: Results) -> str:
    seconds = max(run["seconds"] + run.get("warm_start_seconds", 0) for run in runs)
    return f"{seconds / 60:.1f}"


def _build_accuracy_table(results: Results, experiment: str) -> Table:
    def build_row(row: _RowSettings) -> list[str]:
        settings, defaults = row._asdict(), _RowSettings._field_defaults
        flags = [
            f"--{name}={value}" for name, value in settings.items() if value != defaults.get(name)
        ]
        published_accuracy = str(_get_published_accuracy(experiment, row) or "")
        if not (runs := _select_runs(results, experiment, **settings)):
            return [f"`{' '.join(flags)}`", published_accuracy, "not run"]
        if runs[0]["data"]["from_run"]:
            flags.append("--from_run=RUN")
        is_transductive = runs[0]["transductive"]
        single_device_marker = " ‡" if runs[0]["device"].startswith("1 x") else ""
        return [
            f"`{' '.join(flags)}`",
            published_accuracy,
            _format_accuracy(runs) if is_transductive else "",
            _format_accuracy(runs, "inductive_" if is_transductive else ""),
            runs[0]["split"],
            str(len(runs)),
            _format_max_minutes(runs) + single_device_marker,
        ]

    header = "Flags,Published (%),Transductive (%),Inductive (%),Split,Seeds,Minutes"
    return [header.split(","), *map(build_row, _ROWS_BY_EXPERIMENT[experiment])]


def _build_sinusoid_table(results: Results) -> Table:
    (run,), steps = _select_runs(results, "sinusoid", algo="maml"), (0, 1, 10)
    return [
        ["Mean squared error after", "0 steps", "1", "10", "Published: 1; 10", "Minutes for both"],
        [
            "MAML",
            *(f"{run['mse'][step]:.3f} ± {run['ci95'][step]:.3f}" for step in steps),
            "0.67; 0.35",
            _format_max_minutes([run]),
        ],
        ["Pre-trained", *(f"{run['baseline_mse'][step]:.2f}" for step in steps), "2.41; 2.19"],
    ]


def _build_return_table(results: Results) -> Table:
    def build_row(env_name: str, algo: str) -> list[str]:
        cells = [f"`{env_name}`", f"`{algo}`", f"{_PUBLISHED_RETURNS[env_name, algo]:.1f}"]
        if not (runs := _select_runs(results, "rl", env=env_name, algo=algo)):
            return [*cells, "not run"]
        run = runs[0]
        for mean_return, ci95 in zip(run["returns"], run["ci95"], strict=True):
            cells.append(f"{mean_return:.1f} ± {ci95:.1f}")
        return [*cells, str(run["episodes"]), _format_max_minutes([run])]

    header = "`--env`,`--algo`,Published at 1 step,0 steps,1,2,3,Tasks,Minutes"
    return [
        header.split(","),
        *(build_row(env_name, algo) for env_name, algo in _PUBLISHED_RETURNS),
    ]


def build_tables(results: Results) -> dict[str, Table]:
    """Builds each table as a header followed by rows, keyed by the name of its marker."""
    return {
        **{name: _build_accuracy_table(results, name) for name in _ROWS_BY_EXPERIMENT},
        "sinusoid": _build_sinusoid_table(results),
        "returns": _build_return_table(results),
    }


def plot_accuracies(results: Results) -> Figure:
    """Plots each method's default-preset and published accuracy on 5-way 1-shot Omniglot."""
    figure, (axes,) = plots.create_figure()
    figure.set_size_inches(6, 3.4)
    runs_by_algo = {
        algo: runs
        for algo in METHODS
        if (runs := _select_runs(results, "omniglot", **_RowSettings(algo)._asdict()))
    }
    for is_transductive, label in ((True, "transductive"), (False, "inductive")):
        points = [
            (index, *_compute_mean_accuracy(runs))
            for index, runs in enumerate(runs_by_algo.values())
            if runs[0]["transductive"] == is_transductive
        ]
        row_indices, accuracies, intervals = zip(*points, strict=True)
        axes.errorbar(accuracies, row_indices, xerr=intervals, fmt="o", label=f"metajax, {label}")
    row_count = len(runs_by_algo)
    published_accuracies = [
        _get_published_accuracy("omniglot", _RowSettings(algo)) for algo in runs_by_algo
    ]
    axes.plot(
        np.array(published_accuracies, float),
        range(row_count),
        "k|",
        markersize=12,
        label="published",
    )
    tick_labels = [
        f"{algo}, {_format_max_minutes(runs)} min" for algo, runs in runs_by_algo.items()
    ]
    axes.set_yticks(range(row_count), tick_labels)
    axes.set(xlabel="Omniglot 5-way 1-shot accuracy (%), on 2 CPU cores", ylim=(row_count, -1))
    axes.legend(fontsize=8)
    return figure
