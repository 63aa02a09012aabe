"""Creating and saving figures, and the curves of training and adaptation."""

import functools
import io
import mimetypes
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from metajax.output_files import write_atomically
from metajax.types import InputError, JsonObject

if TYPE_CHECKING:  # `import metajax` does not load Matplotlib.
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    from metajax.training.scores import Scores

# `is_own_figure` recognises earlier output by these, so they must not change.
_PANEL_WIDTH_INCHES, _HEIGHT_INCHES, _DPI = 4.6, 3.6, 130
_VECTOR_FORMATS = ("pdf", "svg", "eps", "ps")
_FORMATS = ("png", "jpg", "jpeg", "tif", "tiff", "webp", *_VECTOR_FORMATS)
_MAX_LABEL_LENGTH, _MAX_LEGEND_LENGTH, _MAX_PANEL_COUNT = 120, 10, 12


def create_figure(
    column_count: int = 1, *, share_axes: bool = False
) -> tuple["Figure", list["Axes"]]:
    """Creates a figure with a row of axes, without pyplot, so it needs no display or globals."""
    from matplotlib.figure import Figure

    figure = Figure(
        (_PANEL_WIDTH_INCHES * column_count, _HEIGHT_INCHES), dpi=_DPI, layout="constrained"
    )
    (all_axes,) = figure.subplots(
        1, column_count, squeeze=False, sharex=share_axes, sharey=share_axes
    )
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    # A notebook has no display rule for figures until pyplot has created one.
    vars(figure)["_repr_png_"] = functools.partial(_render_png, figure)
    return figure, list(all_axes)


def _write_figure(figure: "Figure", file: BinaryIO, file_format: str) -> None:
    with warnings.catch_warnings():
        # A user's label can be too long, or in a script that the font lacks.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not|constrained_layout")
        figure.savefig(file, format=file_format, dpi=_DPI, bbox_inches=figure.bbox_inches)


def _render_png(figure: "Figure") -> bytes:
    _write_figure(figure, buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def get_figure_format(path: Path) -> str:
    """Returns the format that the suffix of `path` names, or PNG if it names no file type."""
    suffix = path.suffix.lower().removeprefix(".")
    if suffix in _FORMATS:
        return suffix
    if mimetypes.guess_type(path.name)[0]:
        raise InputError(f"Expected a plot suffix among {', '.join(_FORMATS)}; got {path}.")
    return "png"


def save_figure(figure: "Figure", path: Path) -> None:
    """Writes `figure` atomically at exactly `path`, at its own size whatever matplotlibrc says."""
    with write_atomically(path) as file:
        _write_figure(figure, file, get_figure_format(path))


def is_own_figure(path: Path) -> bool:
    """Returns whether `path` has the exact dimensions of a `figure`, in pixels or in points.

    Dimensions, unlike metadata, exist in every format and in the output of every release.
    """
    from PIL import Image

    if get_figure_format(path) in _VECTOR_FORMATS:
        content = path.read_bytes()
        height_points = re.escape(f" {72 * _HEIGHT_INCHES:g}").encode()
        page_size = rb"(MediaBox|viewBox)[^\n]*%b\b|%b rectclip" % (height_points, height_points)
        return b"Matplotlib" in content and bool(re.search(page_size, content))
    try:
        with Image.open(path) as image:
            panel_count = image.width / (_PANEL_WIDTH_INCHES * _DPI)
            # Matplotlib truncates the width to whole pixels.
            width_error = abs(panel_count - round(panel_count)) * _PANEL_WIDTH_INCHES * _DPI
            return image.height == round(_HEIGHT_INCHES * _DPI) and width_error < 1.5
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _shorten_label(text: str) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


def set_literal_text(artist: "Text", text: str) -> None:
    """Shows `text` on one line of bounded length, without parsing it as mathtext or TeX."""
    artist.set(text=_shorten_label(text), parse_math=False, usetex=False)


def set_tick_labels(axis: "Axis", labels: Sequence[str], font_size: float) -> None:
    """Puts literal text at the positions 0, 1, 2, ... of `axis`."""
    labels = [*map(_shorten_label, labels)]
    axis.set_ticks(range(len(labels)), labels, fontsize=font_size, parse_math=False, usetex=False)


def set_axis_labels(axes: "Axes", x_label: str, y_label: str) -> None:
    """Labels both axes with literal text."""
    set_literal_text(axes.xaxis.label, x_label)
    set_literal_text(axes.yaxis.label, y_label)


def add_legend(
    axes: "Axes", handles: Mapping[str, "Artist"], font_size: float | None = None
) -> None:
    """Adds a legend whose labels, the keys of `handles`, are literal text."""
    # Matplotlib omits a label that starts with "_", so the labels are set afterwards.
    legend = axes.legend([*handles.values()], ["label"] * len(handles), fontsize=font_size)
    for artist, label in zip(legend.get_texts(), handles, strict=True):
        set_literal_text(artist, label)


def _get_panel_name(name: str) -> str:
    """Returns a metric's name without the indices of a vector's entries."""
    return re.sub(r"(/\d+)+$", "", name)


def plot_learning_curve(records: Sequence[JsonObject], title: str = "") -> "Figure":
    """Returns a figure with a panel for each logged metric or vector, and its validation values."""
    logged_names = dict.fromkeys(name.removeprefix("val_") for each in records for name in each)
    names = [name for name in logged_names if name not in ("step", "seconds_per_step")] or ["loss"]
    panel_names = [*dict.fromkeys(map(_get_panel_name, names))]
    if len(panel_names) > _MAX_PANEL_COUNT:  # The loss and the validated score take precedence.
        keys = {key for each in records for key in each}
        panel_names.sort(key=lambda name: name != "loss" and f"val_{name}" not in keys)
    figure, all_axes = create_figure(min(len(panel_names), _MAX_PANEL_COUNT))
    for axes, panel_name in zip(all_axes, panel_names, strict=False):
        lines = {}
        for name in (name for name in names if _get_panel_name(name) == panel_name):
            training = (name, "training", "C0-") if name == panel_name else (name, name, "-")
            for key, label, style in (training, (f"val_{name}", "validation", "C1o-")):
                if points := [(x["step"], x[key]) for x in records if x.get(key) is not None]:
                    (lines[label],) = axes.plot(*zip(*points, strict=True), style, linewidth=1)
        if 0 < len(lines) <= _MAX_LEGEND_LENGTH:
            add_legend(axes, lines)
        set_axis_labels(axes, "outer step", panel_name)
    if title:
        set_literal_text(figure.suptitle(""), title)
    return figure


def draw_adaptation(axes: "Axes", curves: Mapping[str, "Scores"]) -> None:
    """Draws scores against adaptation steps, with their 95% intervals."""
    lines = {}
    for label, scores in curves.items():
        steps, mean = np.arange(len(scores.curve)), np.array(scores.curve)
        (lines[label],) = axes.plot(steps, mean, "o-", markersize=3)
        axes.fill_between(steps, mean - scores.intervals, mean + scores.intervals, alpha=0.2)
    metrics = dict.fromkeys(scores.metric for scores in curves.values())
    set_axis_labels(axes, "adaptation steps", ", ".join(metrics))
    axes.locator_params("x", integer=True)
    add_legend(axes, lines)


def plot_adaptation_curve(scores: "Scores") -> "Figure":
    """Returns `draw_adaptation` as a figure of its own."""
    figure, (axes,) = create_figure()
    draw_adaptation(axes, {str(scores): scores})
    return figure
