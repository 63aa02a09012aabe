"""Labelled image data sets from tensorflow-datasets."""

import functools
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from metajax.data.readers.files import File
from metajax.types import InputError

try:
    import tensorflow_datasets as tfds
except ImportError as error:
    if sys.version_info >= (3, 15):
        raise InputError(
            "--tfds requires tensorflow-datasets, whose dependency array_record has no build for "
            "Python 3.15 or later. Use Python 3.14, and install metajax[tfds] there."
        ) from error
    raise InputError("--tfds requires the extra metajax[tfds].") from error

type _Example = Mapping[str, Any]  # Each data set defines its own feature types.


def _prepare_builder(name: str, data_dir: str | None) -> tfds.core.DatasetBuilder:
    """Returns the data set's builder, after preparing it as ArrayRecord files if necessary."""
    try:
        builder = tfds.builder(name, data_dir=data_dir)
        if not builder.is_prepared():
            builder.download_and_prepare(file_format="array_record")
    except ImportError as error:
        raise InputError(f"Preparing {name} requires the package {error.name}.") from error
    except tfds.core.DatasetNotFoundError as error:
        raise InputError(
            f"Expected --tfds to name a data set of tensorflow-datasets; got {name!r}."
        ) from error
    except tfds.download.DownloadError as error:
        raise InputError(f"Could not download {name}: {error}") from error
    except Exception as error:  # Builders and their metadata parsers raise many types.
        directory = data_dir or tfds.core.constants.DATA_DIR
        raise InputError(f"Cannot load {name} from {directory}: {error!r}") from error
    if builder.info.file_format is not tfds.core.FileFormat.ARRAY_RECORD:
        raise InputError(
            f"Expected ArrayRecord files in {builder.data_dir}; got {builder.info.file_format}. "
            "Pass another directory as --data_dir to prepare the data set there."
        )
    return builder


def read_classes(name: str, data_dir: str | None = None) -> dict[str, list[File]]:
    """Returns each class's image files, merged over the train, validation and test splits.

    Args:
        data_dir: the directory of prepared data sets; by default `$TFDS_DATA_DIR` or TFDS's own.
    """
    builder = _prepare_builder(name, data_dir)
    features = builder.info.features
    image_key, label_key, *_ = builder.info.supervised_keys or ("image", "label")
    feature_types = {image_key: tfds.features.Image, label_key: tfds.features.ClassLabel}
    if not all(
        key in features and isinstance(features[key], feature_type)
        for key, feature_type in feature_types.items()
    ):
        raise InputError(
            f"Expected --tfds={name} to have an Image and a ClassLabel feature; got the features "
            f"{', '.join(features)}."
        )
    label_names = {
        key: feature.names
        for key, feature in features.items()
        if isinstance(feature, feature_types[label_key])
    }

    def get_class_name(example: _Example) -> str:
        if builder.name == "omniglot":
            alphabet = label_names["alphabet"][example["alphabet"]]
            return f"{alphabet}/character{example['alphabet_char_id'] + 1:02}"
        return label_names[label_key][example[label_key]]

    lock = threading.Lock()  # Images are decoded on several threads, and share one reader.

    def read_image_bytes(examples: Sequence[_Example], index: int) -> bytes:
        with lock:
            return examples[index][image_key]

    # Splits with other names, such as Omniglot's small1, repeat examples.
    splits = [split for split in ("train", "validation", "test") if split in builder.info.splits]
    source = Path(builder.data_dir, "dataset_info.json")
    classes: dict[str, list[File]] = {}
    for split in splits or builder.info.splits:
        try:
            examples = builder.as_data_source(
                split, decoders={image_key: tfds.decode.SkipDecoding()}
            )
            # A test set with withheld labels has the label -1.
            class_names = [
                get_class_name(example) if example[label_key] >= 0 else None for example in examples
            ]
        except Exception as error:
            raise InputError(f"Cannot read {split} in {builder.data_dir}: {error!r}") from error
        for index, class_name in enumerate(class_names):
            if class_name is not None:
                path = PurePosixPath(name, split, str(index))
                file = File(str(path), source, functools.partial(read_image_bytes, examples, index))
                classes.setdefault(class_name, []).append(file)
    return dict(sorted(classes.items()))
