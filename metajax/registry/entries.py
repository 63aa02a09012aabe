"""The entry types of the four registries, and the arguments of their builders."""

import dataclasses
from collections.abc import Callable, Mapping, Sized
from typing import TYPE_CHECKING, NamedTuple

from metajax.data.tasks.episodes import Classes
from metajax.registry.options import Options, advanced_option
from metajax.types import InputError, JsonObject, Learner, Loss, Network, Sampler, Shape

if TYPE_CHECKING:  # `import metajax` does not load Pillow.
    from metajax.data.images.encoding import ImageEncoder


class Problem(NamedTuple):
    """What the tasks require of a learner.

    Attributes:
        ways: outputs of a test task: its classes, or 1 for regression.
        train_ways: the same for a training task.
        class_count: classes in the training split; `None` for regression.
        loss: `(outputs, targets) ->` a loss for each example.
    """

    ways: int
    train_ways: int
    class_count: int | None
    loss: Loss


class Capabilities(NamedTuple):
    """What generic code needs to know about a method.

    Attributes:
        supports_any_ways: it fits a new head to each task, so test tasks can have other ways.
        fits_classifier_only: adaptation only fits a classifier to fixed features. The method then
            cannot do regression, and `classify` computes each image's features once.
        requires_queries: its objective reads the query set.
        uses_global_labels: training labels index the split's classes. The head for those labels is
            not used at test time, and exports omit it.
        max_support_size: the number of examples that `classify` adapts it to at most.
    """

    supports_any_ways: bool = False
    fits_classifier_only: bool = False
    requires_queries: bool = True
    uses_global_labels: bool = False
    max_support_size: int = 2000


_GRADIENT_CAPABILITIES = Capabilities()


class MethodOptions(Options):
    """The base of a method's options."""

    def check_trainable(self) -> None:
        """Raises `InputError` if these options allow no learning."""

    def should_freeze_head(self) -> bool:
        """Returns whether the outer optimiser leaves the head's parameters unchanged."""
        return False


class TrainableHeadOptions(MethodOptions):
    """The base for a method that meta-learns parameters of its head."""

    freeze_head: bool = advanced_option(
        False, "Exclude the head from the outer update; it still adapts to each task."
    )

    def should_freeze_head(self) -> bool:
        """Returns the value of `freeze_head`."""
        return self.freeze_head


@dataclasses.dataclass(frozen=True)
class MethodEntry[T: MethodOptions]:
    """A value of `--algo`.

    Attributes:
        options_class: its options.
        build: `(options, network, problem) -> Learner`.
        capabilities: a constant, or a function of the options.
        base_preset: the method whose presets apply where this one has none of its own.
    """

    options_class: type[T]
    build: Callable[[T, Network, Problem], Learner]
    capabilities: Capabilities | Callable[[T], Capabilities] = _GRADIENT_CAPABILITIES
    base_preset: str | None = None

    def get_capabilities(self, options: T) -> Capabilities:
        """Returns the method's capabilities under `options`."""
        return self.capabilities(options) if callable(self.capabilities) else self.capabilities


@dataclasses.dataclass(frozen=True)
class NetworkEntry[T: Options]:
    """A value of `--network`.

    Attributes:
        options_class: its options.
        build: `(options, input_shape) -> Network`, which maps inputs to flat features.
        requires_images: an input must be `(height, width, channels)`.
    """

    options_class: type[T]
    build: Callable[[T, Shape], Network]
    requires_images: bool = False


@dataclasses.dataclass(frozen=True)
class BackboneEntry[T: Options]:
    """A value of `--backbone`. Its name is the `model_type` in a weight directory's config.json.

    Attributes:
        options_class: its options.
        build: `(options, source) -> ImageEncoder`, where `source` is the name or such a directory.
    """

    options_class: type[T]
    build: Callable[[T, str], "ImageEncoder"]


class DataRequest(NamedTuple):
    """What a data set's loader needs besides its options.

    Attributes:
        data_directory: the value of `--data_dir`.
        evaluation_split: "test" or "val".
        trained_metadata: the `data` of the run that `--from_run` names, if any.
        build_encoder: returns the run's mapping from images to inputs.
        report: receives a line of progress for the user.
        warm_start_metadata: the `data` of the run that `--warm_start` names, if any.
    """

    data_directory: str | None
    evaluation_split: str
    trained_metadata: JsonObject | None
    build_encoder: Callable[[], "ImageEncoder"]
    report: Callable[[str], None]
    warm_start_metadata: JsonObject | None = None

    def check_evaluation_split(self, splits: Mapping[str, Sized], split_name: str) -> None:
        """Raises `InputError` if `splits` has no classes under `evaluation_split`."""
        if not splits[self.evaluation_split]:
            raise InputError(
                f"--eval_on={self.evaluation_split}, but the {split_name} split has no such "
                "classes."
            )


class ClassificationData(NamedTuple):
    """Labelled examples, split by class.

    Attributes:
        title: the data set's name in messages.
        splits: the classes under "train", "val" and "test".
        has_rotated_classes: each quarter-turn of a training class is another class.
        rotates_test_classes: the same holds for validation and test classes.
        metadata: what the run records about data that the loader itself compares with
            `trained_metadata`. Without it, `--from_run` requires identical data.
    """

    title: str
    splits: dict[str, Classes]
    has_rotated_classes: bool = False
    rotates_test_classes: bool = False
    metadata: JsonObject | None = None


class RegressionData(NamedTuple):
    """An unlimited family of regression tasks with one output.

    Attributes:
        title: the data set's name in messages.
        input_shape: the shape of one input.
        make_sampler: `(shots, queries) -> Sampler`, with `(examples, 1)` targets.
        plot_limits: for scalar inputs, the target range of a plot of fitted functions.
    """

    title: str
    input_shape: Shape
    make_sampler: Callable[[int, int], Sampler]
    plot_limits: tuple[float, float] | None = None


@dataclasses.dataclass(frozen=True)
class DatasetEntry[T: Options]:
    """A data set, which `python -m experiments NAME` trains on.

    Attributes:
        options_class: its options; a subclass of `ImageOptions` for image classification.
        load: `(options, request) ->` the data.
        preset: the key of its presets in `experiments.presets.catalog.PRESETS`.
        reads_files: its command has `--data_dir`.
        cpu_device_count: a fixed count, for tasks that are too small to gain from several.
    """

    options_class: type[T]
    load: Callable[[T, DataRequest], ClassificationData | RegressionData]
    preset: str
    reads_files: bool = True
    cpu_device_count: int | None = None
