"""Few-shot image classification: adaptation to labelled examples, and prediction."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from metajax import parallel, placement
from metajax.classify.models import Model, load
from metajax.data.images import decoding, duplicates
from metajax.data.images.encoding import DRAFT_SIZE, encode_in_blocks
from metajax.data.readers import files, image_directories
from metajax.task_program import TaskProgram
from metajax.types import Batch, InputError, Learner, ModelState, Params, PyTree

type ImageInput = files.File | Image.Image | np.ndarray
type Source = str | Path | ImageInput
"""An image file, a directory or zip of them, a Pillow image, or one image's uint8 pixels."""
type ErrorHandler = Callable[[InputError], None]

_MAX_LEAVE_ONE_OUT_TRIALS = 100  # Each trial runs one adaptation.


class Prediction(NamedTuple):
    """The most probable label of one image, and the probability of every label.

    Attributes:
        path: the image's file, or `None` for an in-memory image.
        label: the label with the highest probability.
        probabilities: the probability of each label; they sum to 1.

    Examples:
        >>> from metajax.classify import Prediction
        >>> path, label, probabilities = Prediction("a.png", "cat", {"cat": 0.75, "dog": 0.25})
        >>> f"{path}: {label} ({probabilities[label]:.0%})"
        'a.png: cat (75%)'
    """

    path: str | None
    label: str
    probabilities: dict[str, float]


def list_images(
    sources: Source | Iterable[Source], on_error: ErrorHandler | None = None
) -> list[ImageInput]:
    """Returns the individual images in `sources`, without decoding them.

    Args:
        on_error: receives the error of a path without images; by default it is raised.
    """
    if isinstance(sources, np.ndarray | jax.Array):
        return list(np.asarray(sources)) if sources.ndim == 4 else [np.asarray(sources)]
    if isinstance(sources, files.File | Image.Image):
        return [sources]
    if not isinstance(sources, str | Path):
        if isinstance(sources, bytes | bytearray) or not np.iterable(sources):
            raise InputError(
                "Expected each image to be a path, a Pillow image or a uint8 array; "
                f"got {type(sources).__name__}."
            )
        return [image for source in sources for image in list_images(source, on_error)]
    path = Path(sources).expanduser()
    try:
        if not path.exists():
            raise InputError(f"Expected an image file, directory or zip; {sources} does not exist.")
        is_collection = path.is_dir() or path.suffix.lower() == ".zip"
        return [*image_directories.list_images(path)] if is_collection else [files.make_file(path)]
    except InputError as error:
        if on_error is None:
            raise
        on_error(error)
        return []


def _convert_to_pillow(image: Image.Image | np.ndarray) -> Image.Image:
    if not isinstance(image, np.ndarray):
        return image
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] > (4,):
        raise InputError(
            "Expected a uint8 image of shape (height, width) or (height, width, channels), with at "
            f"most 4 channels; got {image.dtype} {image.shape}. Pass several images as a list."
        )
    return Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)


def _prepare_pixels(model: Model, named_image: tuple[str, ImageInput]) -> np.ndarray:
    name, image = named_image
    version = model.reader.preprocessing
    if isinstance(image, files.File):
        return decoding.decode_image(image, model.reader.prepare, DRAFT_SIZE, preprocessing=version)
    try:
        return model.reader.prepare(decoding.normalize_image(_convert_to_pillow(image), version))
    except InputError as error:
        raise InputError(f"Cannot use {name}: {error}") from error


def _decode_image(image: ImageInput) -> Image.Image:
    if isinstance(image, files.File):
        return duplicates.decode_file(image)
    return decoding.normalize_image(_convert_to_pillow(image))


def _name_images(groups: dict[str, list[ImageInput]]) -> list[tuple[str, ImageInput]]:
    """Pairs each image with `group[index]`, which identifies an in-memory image in errors."""
    return [
        (f"{group}[{index}]", image)
        for group, images in groups.items()
        for index, image in enumerate(images)
    ]


def _select_distinct_indices(classes: dict[str, list[ImageInput]]) -> list[int]:
    """Returns the index of one copy of each image, in the concatenation of all `classes`."""
    named_images = _name_images(classes)
    return duplicates.select_distinct(
        duplicates.identify_images([image for _, image in named_images], _decode_image),
        [label for label, images in classes.items() for _ in images],
        [
            str(image.path) if isinstance(image, files.File) else name
            for name, image in named_images
        ],
    )


def _encode_images(
    model: Model,
    groups: dict[str, list[ImageInput]],
    progress: bool,
    on_error: ErrorHandler | None = None,
) -> Iterator[tuple[list[tuple[str, ImageInput]], np.ndarray]]:
    """Yields blocks of named images, each with the learner's inputs for them."""
    prepare = functools.partial(_prepare_pixels, model)
    return encode_in_blocks(
        _name_images(groups), prepare, model.reader.embed, on_error=on_error, progress=progress
    )


@functools.partial(jax.jit, static_argnums=0)
def _adapt_to_support(
    learner: Learner, variables: tuple[Params, ModelState], support: Batch
) -> PyTree:
    return learner.adapt(*variables, jax.random.key(0), support)


@functools.lru_cache(32)
def _make_predictor(learner: Learner, ways: int) -> Callable[[PyTree, jax.Array], jax.Array]:
    return lambda adapted, x: jax.nn.softmax(learner.predict(adapted, x[None])[0, :ways])


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A model that `fit` has adapted to a set of classes.

    Attributes:
        labels: the class names, in the order of their integer targets.
        model: the model, configured for these classes.
        learner: the learner that adapts and predicts.
        support: the distinct examples, as inputs `(examples, ...)` and targets `(examples,)`.
        adapted: the result of `learner.adapt` on `support`.

    Examples:
        >>> import numpy as np
        >>> from metajax import classify
        >>> line = 255 * np.eye(28, dtype=np.uint8)
        >>> support = {"falling": line, "rising": line[::-1]}
        >>> classifier = classify.fit(support, model="omniglot")
        >>> queries = [np.pad(line[::-1], 10), np.pad(line, 10)]
        >>> [prediction.label for prediction in classifier.stream(queries)]
        ['rising', 'falling']
    """

    labels: tuple[str, ...]
    model: Model = dataclasses.field(repr=False)
    learner: Learner = dataclasses.field(repr=False)
    support: Batch = dataclasses.field(repr=False)
    adapted: PyTree = dataclasses.field(repr=False)

    def stream(
        self,
        sources: Source | Iterable[Source],
        *,
        on_error: ErrorHandler | None = None,
        progress: bool = False,
    ) -> Iterator[Prediction]:
        """Yields the predictions in order, with only one block of decoded images in memory.

        Args:
            sources: image files, directories, zips, Pillow images or uint8 arrays.
            on_error: receives the error of an unreadable image; by default it is raised.
            progress: whether to show a progress bar.
        """
        predict = _make_predictor(self.learner, len(self.labels))
        groups = {"images": list_images(sources, on_error)}
        for block, inputs in _encode_images(
            self.model, groups, on_error=on_error, progress=progress
        ):
            probability_rows = self.model.checked(parallel.map_rows(predict, self.adapted, inputs))
            for (_, image), row in zip(block, probability_rows, strict=True):
                path = str(image.path) if isinstance(image, files.File) else None
                probabilities = dict(zip(self.labels, row.tolist(), strict=True))
                yield Prediction(path, self.labels[row.argmax()], probabilities)

    def predict(self, sources: Source | Iterable[Source]) -> list[Prediction]:
        """Returns each image's prediction, in order. No prediction depends on another image."""
        return list(self.stream(sources))

    def leave_one_out(self) -> tuple[int, int]:
        """Returns the numbers of correct and of all trials in leave-one-out cross-validation.

        A class's only example is never held out. Of more than 100 eligible support examples, 100
        evenly spaced ones are held out.
        """
        targets = np.asarray(self.support.targets)
        eligible_indices = np.flatnonzero(np.bincount(targets)[targets] > 1)
        if not len(eligible_indices):
            return 0, 0
        trial_count = min(len(eligible_indices), _MAX_LEAVE_ONE_OUT_TRIALS)
        positions = np.linspace(0, len(eligible_indices) - 1, trial_count).astype(int)
        held_out_indices = eligible_indices[positions]
        predict = _make_predictor(self.learner, len(self.labels))

        def predict_held_out(shared_inputs: PyTree, index: jax.Array) -> jax.Array:
            variables, support, held_out_indices = shared_inputs
            remaining_support = support._replace(
                mask=jnp.arange(len(targets)) != held_out_indices[index]
            )
            adapted = _adapt_to_support(self.learner, variables, remaining_support)
            return predict(adapted, support.inputs[held_out_indices[index]]).argmax()

        shared_inputs = (self.model.params, self.model.state), self.support, held_out_indices
        predicted_targets = TaskProgram(
            lambda size, x: parallel.map_over_tasks(predict_held_out, x, trial_count, size),
            trial_count,
            chunk=1,
        )(shared_inputs)
        return int((np.asarray(predicted_targets) == targets[held_out_indices]).sum()), trial_count


@placement.suspend_user_mesh
def fit(
    support: str | Path | Mapping[str, Source | Iterable[Source]],
    model: str | Path | Model = "dinov2",
    *,
    progress: bool = False,
) -> Classifier:
    """Adapts a model to labelled images, and returns the resulting `Classifier`.

    Classes can have different sizes, and duplicate images count once.

    Args:
        support: a directory or zip with a subdirectory for each class, a CSV of path and label, or
            a mapping from each label to its images. An image is a path, a Pillow image, or a uint8
            array of shape `(height, width)` or `(height, width, channels)`.
        model: the `model` argument of `load`, or its result.
        progress: whether to show a progress bar.

    Examples:
        >>> import numpy as np
        >>> from metajax import classify
        >>> diagonal = 255 * np.eye(28, dtype=np.uint8)
        >>> cross = diagonal | diagonal[::-1]
        >>> classifier = classify.fit({"line": diagonal, "cross": cross}, model="omniglot")
        >>> classifier.labels
        ('line', 'cross')
        >>> classifier.predict(np.pad(cross, 10))[0].label
        'cross'
    """
    sources_by_label = (
        support if isinstance(support, Mapping) else image_directories.read_support_classes(support)
    )
    classes = {label: list_images(sources) for label, sources in sources_by_label.items()}
    if empty_labels := [label for label, images in classes.items() if not images]:
        raise InputError(f"Expected at least 1 image in support[{empty_labels[0]!r}]; got 0.")
    class_sizes = tuple(map(len, classes.values()))
    model = model if isinstance(model, Model) else load(model)
    # Raises on too many classes or examples before any image is decoded.
    model.ready_for(class_sizes)
    inputs = np.concatenate(
        [block_inputs for _, block_inputs in _encode_images(model, classes, progress=progress)]
    )
    indices = _select_distinct_indices(classes)
    targets = np.repeat(np.arange(len(class_sizes)), class_sizes)[indices]
    model, learner = model.ready_for(tuple(np.bincount(targets).tolist()))
    support_batch = Batch(jnp.asarray(inputs[indices]), jnp.asarray(targets))
    adapted = _adapt_to_support(learner, (model.params, model.state), support_batch)
    return Classifier(
        tuple(classes), model, learner, support_batch, placement.replicate_tree(adapted)
    )
