"""Learning and adaptation curves on pyplot's figures, which a notebook displays."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from metajax.train_state import TrainState, select_metrics
from metajax.training import plots
from metajax.training.scores import Scores
from metajax.types import InputError

if TYPE_CHECKING:  # `import metajax` does not load Matplotlib.
    from matplotlib.axes import Axes


def _create_axes() -> "Axes":
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _label_values[T](name: str, values: T | Mapping[str, T], expected: type[T]) -> dict[str, T]:
    """Returns `values` as a dict by label, in which a single value has the label `name`."""
    items = values.items() if isinstance(values, Mapping) else [(name, values)]
    if not items or not all(isinstance(value, expected) for _, value in items):
        raise InputError(
            f"Expected {name} to be a {expected.__name__}, or a non-empty dict of them; got "
            f"{[type(value).__name__ for _, value in items]}."
        )
    return {str(label): value for label, value in items}


def plot_learning_curves(
    train_state: TrainState | Mapping[str, TrainState],
    metric: str | None = None,
    *,
    axes: "Axes | None" = None,
) -> "Axes":
    """Plots a metric of `TrainState.history` against the outer step, and returns the axes.

    Args:
        train_state: a result of `train` or `rl.train`, or a dict of them by label.
        metric: a key of the records. The default is "loss", or "return" in RL. The name of a vector
            or a dict draws a line for each of its entries.
        axes: where to draw; by default, on a new pyplot figure.

    Examples:
        >>> import metajax
        >>> history = ({"step": 10, "loss": 2.0}, {"step": 20, "loss": 1.0})
        >>> train_state = metajax.TrainState.create({}, {}, (), seed=0)._replace(history=history)
        >>> metajax.plot_learning_curves(train_state).lines[0].get_xydata().tolist()
        [[10.0, 2.0], [20.0, 1.0]]
    """
    points_by_label = {}
    for label, state in _label_values("train_state", train_state, TrainState).items():
        if not state.history:
            raise InputError(f"Expected {label!r} to have the history of train; got no records.")
        names = list(select_metrics(state.history[-1]))
        metric = metric or ("loss" if "loss" in names else "return")
        keys = [key for key in state.history[-1] if key.startswith(f"{metric}/")]
        if not (keys := [metric] if metric in state.history[-1] else keys):
            raise InputError(f"Expected metric to be one of {names} in {label!r}; got {metric!r}.")
        for key in keys:
            entry_label = f"{label}: {key}" if isinstance(train_state, Mapping) else key
            points = [(x["step"], x[key]) for x in state.history if key in x]
            points_by_label[label if key == metric else entry_label] = points
    axes = axes or _create_axes()
    lines = {
        label: axes.plot(*zip(*points, strict=True), marker="o" if len(points) == 1 else "")[0]
        for label, points in points_by_label.items()
    }
    plots.set_axis_labels(axes, "outer step", str(metric))
    if isinstance(train_state, Mapping) or len(lines) > 1:
        plots.add_legend(axes, lines)
    return axes


def plot_adaptation_curves(
    scores: Scores | Mapping[str, Scores], *, axes: "Axes | None" = None
) -> "Axes":
    """Plots mean scores and their 95% intervals against the inner step, and returns the axes.

    Args:
        scores: a result of `evaluate` or `rl.evaluate`, a dict of them by label, or the
            `Scores.metrics` of a dict metric.
        axes: where to draw; by default, on a new pyplot figure.

    Examples:
        >>> import numpy as np
        >>> import metajax
        >>> scores = metajax.Scores(np.array([[4.0, 1.0], [6.0, 3.0]]), "mse")
        >>> metajax.plot_adaptation_curves({"MAML": scores}).lines[0].get_ydata().tolist()
        [5.0, 2.0]
    """
    curves = _label_values(
        "scores", {str(scores): scores} if isinstance(scores, Scores) else scores, Scores
    )
    metrics = {curve.metric for curve in curves.values()}
    if len(metrics) > 1 and any(label != curve.metric for label, curve in curves.items()):
        raise InputError(f"Expected scores of one metric; got {sorted(metrics)}.")
    axes = axes or _create_axes()
    plots.draw_adaptation(axes, curves)
    return axes
