"""The entry of a user's own classes of images."""

import logging
from collections.abc import Collection
from pathlib import Path

from metajax.data.tasks.episodes import Classes
from metajax.registry.datasets import OmniglotOptions
from metajax.registry.entries import ClassificationData, DataRequest, DatasetEntry
from metajax.registry.options import advanced_option
from metajax.types import InputError


def is_omniglot(tfds_name: str) -> bool:
    """Returns whether `--tfds` names Omniglot, which keeps its own splits and presets."""
    return tfds_name.partition(":")[0] == "omniglot"


class UserImageOptions(OmniglotOptions):
    """The options of a user's images."""

    image_size: int = advanced_option(
        32, "The side length of colour inputs.", minimum=4, maximum=512, legacy_value=32
    )
    split_seed: int = advanced_option(
        0, "The seed of the split by class, if the data has no split.", legacy_value=0
    )
    tfds: str = advanced_option(
        "", "A data set of tensorflow-datasets; requires metajax[tfds].", legacy_value=""
    )

    def list_inactive_names(self) -> Collection[str]:
        """Returns `image_size` unless the inputs are colour pixels."""
        return ("image_size",) if self.backbone or self.pixels != "colour" else ()


def _load_user_images(options: UserImageOptions, request: DataRequest) -> ClassificationData:
    from metajax.data import omniglot, user_images
    from metajax.data.readers import image_directories

    source = options.tfds or request.data_directory
    if not source:
        raise InputError("Expected --data_dir with your images, or --tfds; got neither.")
    if options.tfds:
        from metajax.data.readers import tfds

        files_by_class = tfds.read_classes(options.tfds, request.data_directory)
    else:
        files_by_class = image_directories.read_classes(source)
    has_characters = is_omniglot(options.tfds)
    if request.trained_metadata:
        split = user_images.extend_split(request.trained_metadata["split"], list(files_by_class))
    elif has_characters:
        split = omniglot.split_names(list(files_by_class), options.split)
    else:
        split = image_directories.split_classes(
            list(files_by_class), options.ways, options.split_seed
        )
    request.check_evaluation_split(split, options.split)
    splits, metadata = user_images.load_splits(
        files_by_class,
        split,
        request.build_encoder(),
        keep_duplicates=bool(options.tfds),  # A published data set keeps its contents.
        trained_metadata=request.trained_metadata,
        warm_start_metadata=request.warm_start_metadata,
        report=request.report,
    )
    request.report(", ".join(f"{len(names)} {name} classes" for name, names in split.items()))
    rotates_test_classes = has_characters and options.rotates_test_classes()
    return ClassificationData(source, splits, has_characters, rotates_test_classes, metadata)


def load_image_classes(
    source: str | Path,
    *,
    image_size: int = 32,
    pixels: str = "colour",
    backbone: str = "",
    ways: int = 5,
    split_seed: int = 0,
) -> dict[str, Classes]:
    """Decodes labelled image files into the cache, and splits them by class for `episodes`.

    The layouts, the split and the duplicate checks are those of `experiments.images`. Large data
    stays on disk, and each task reads only its own images; the episodes are the same either way.

    Args:
        source: a directory or zip of class directories, or a CSV of path and label.
        image_size: the side length of colour images.
        pixels: "colour", or "drawing" for `(28, 28, 1)` strokes.
        backbone: "dinov2" or a directory with its weights, for features instead of pixels.
        ways: the minimum number of classes in each part of a random split.
        split_seed: the seed of that split, which applies if `source` has none.

    Returns:
        The classes under "train", "val" and "test"; "val" is empty if there are too few. Examples
        are uint8 `(examples, height, width, channels)`, or float32 `(examples, features)`.

    Examples:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> import metajax
        >>> for name in ("train/red", "train/blue", "test/green"):
        ...     Path("colours", name).mkdir(parents=True)
        ...     Image.new("RGB", (9, 9), Path(name).name).save(Path("colours", name, "0.png"))
        >>> splits = metajax.load_image_classes("colours", image_size=8)
        >>> splits["train"].names, splits["test"].examples.shape
        (('train/blue', 'train/red'), (1, 8, 8, 3))
    """
    # Both modules import the catalog, which imports this one.
    from metajax.registry.builders import build_image_encoder
    from metajax.registry.config import Config

    if backbone and pixels != "colour":
        raise InputError(f"Expected pixels='colour' with {backbone=}; got {pixels=}.")
    config = Config.from_values(
        {
            "image_size": image_size,
            "pixels": pixels,
            "backbone": str(backbone),
            "ways": ways,
            "split_seed": split_seed,
        }
    )
    request = DataRequest(
        str(source), "test", None, lambda: build_image_encoder(config), logging.info
    )
    return _load_user_images(config.select_options(UserImageOptions), request).splits


USER_IMAGES = DatasetEntry(UserImageOptions, _load_user_images, preset="images")
