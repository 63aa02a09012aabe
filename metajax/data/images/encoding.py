"""The mapping from images to a network's inputs: pixels, or a backbone's features."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image
from tqdm import tqdm

from metajax import parallel
from metajax.data import cache, omniglot
from metajax.data.drawings.normalization import DRAWING_SIZE
from metajax.data.images import decoding
from metajax.data.images.preprocessing import PREPROCESSING_VERSION
from metajax.data.readers.files import File
from metajax.data.tasks.episodes import Classes
from metajax.types import InputError, Shape

DRAFT_SIZE = 512  # Over twice the size that DINOv2 scales an image to.
_BLOCK_SIZE = 32
_CPU_IN_MEMORY_LIMIT_MB = 50  # Under a tenth of what a process with JAX and a compiled step holds.
_ACCELERATOR_MEMORY_FRACTION = 1 / 8

type Embed = Callable[[np.ndarray], np.ndarray]


class ImageEncoder(NamedTuple):
    """The mapping from images to a model's inputs.

    Attributes:
        name: distinguishes the cached outputs of encoders with equal shapes.
        prepare: converts a normalised image to uint8 pixels.
        shape: the shape of one input.
        embed: converts stacked pixels to inputs, each independently of the others.
        weight_paths: the files that `embed` depends on.
        preprocessing: the version that images are decoded with, before `prepare`.
    """

    name: str
    prepare: Callable[..., np.ndarray]
    shape: Shape
    embed: Embed = np.asarray
    weight_paths: tuple[Path, ...] = ()
    preprocessing: int = PREPROCESSING_VERSION

    @property
    def has_backbone(self) -> bool:
        """Whether `embed` computes float32 features, on the devices of all processes."""
        return bool(self.weight_paths)


def make_pixel_encoder(
    pixel_format: str,
    image_size: int,
    preprocessing: int = PREPROCESSING_VERSION,
    input_shape: Shape | None = None,
) -> ImageEncoder:
    """Returns the encoder of a run without a backbone. `input_shape` overrides the size."""
    colour_shape, drawing_shape = (image_size, image_size, 3), (DRAWING_SIZE, DRAWING_SIZE, 1)
    shape = input_shape or (colour_shape if pixel_format == "colour" else drawing_shape)
    if shape[-1] == 1:
        prepare = functools.partial(
            omniglot.prepare_image, pixels=pixel_format, preprocessing=preprocessing
        )
    else:
        prepare = functools.partial(decoding.resize_image, size=shape[0], channels=3)
    return ImageEncoder(pixel_format, prepare, shape, preprocessing=preprocessing)


def encode_in_blocks[T](
    items: Sequence[T],
    prepare: Callable[[T], np.ndarray],
    embed: Embed,
    on_error: Callable[[InputError], None] | None = None,
    progress: bool = True,
) -> Iterator[tuple[list[T], np.ndarray]]:
    """Yields blocks of readable items and their inputs. Without `on_error`, a failure is raised."""
    bar = tqdm(desc="Reading", total=len(items), unit="image", leave=False, disable=not progress)
    with decoding.create_decoder_pool() as pool, bar:
        for block in itertools.batched(items, _BLOCK_SIZE):
            readable_items, pixels = [], []
            for item, future in [(item, pool.submit(prepare, item)) for item in block]:
                try:
                    pixels.append(future.result())
                    readable_items.append(item)
                except InputError as error:
                    if on_error is None:
                        raise
                    on_error(error)
            if pixels:
                yield readable_items, embed(np.stack(pixels))
            bar.update(len(block))


def _encode_by_class(
    items_by_class: Mapping[str, Any], prepare: Callable[[Any], np.ndarray], embed: Embed
) -> Iterator[tuple[str, np.ndarray]]:
    items = [item for class_items in items_by_class.values() for item in class_items]
    rows = (row for _, block in encode_in_blocks(items, prepare, embed) for row in block)
    for name, class_items in items_by_class.items():
        for block in itertools.batched(itertools.islice(rows, len(class_items)), _BLOCK_SIZE):
            yield name, np.stack(block)


def _get_in_memory_limit() -> float:
    """Returns the size in bytes above which inputs stay on disk."""
    limit_mb: float = _CPU_IN_MEMORY_LIMIT_MB
    if jax.default_backend() != "cpu":  # An accelerator would idle during each read.
        limit_mb = _ACCELERATOR_MEMORY_FRACTION * parallel.get_device_memory() / 1e6
    return cache.read_size_variable("METAJAX_IN_MEMORY_LIMIT_MB", limit_mb) * 1e6


def encode_files(encoder: ImageEncoder, files_by_class: dict[str, list[File]]) -> Classes:
    """Returns the inputs of image files, cached until one of them or its class changes.

    Above the in-memory limit, the examples are a `DiskArray`.
    """
    all_files = [file for files in files_by_class.values() for file in files]
    byte_count = len(all_files) * math.prod(encoder.shape) * (4 if encoder.has_backbone else 1)
    should_stream = byte_count > _get_in_memory_limit()
    class_sizes = {name: len(files) for name, files in files_by_class.items()}
    settings = [class_sizes, encoder.shape, encoder.name, encoder.preprocessing]
    digest = cache.compute_digest([*settings, *(file.location for file in all_files)])

    def read_pixels(file: File) -> np.ndarray:
        return decoding.decode_image(
            file, encoder.prepare, DRAFT_SIZE, preprocessing=encoder.preprocessing
        )

    classes = cache.open_cached_classes(
        f"images-{digest}",
        itertools.chain((file.source for file in all_files), encoder.weight_paths),
        lambda: _encode_by_class(files_by_class, read_pixels, encoder.embed),
        byte_count,
        is_collective=encoder.has_backbone,
    )
    return classes if should_stream else cache.map_classes(classes)


def encode_pixels(
    encoder: ImageEncoder, classes: Classes, max_class_size: int | None = None
) -> Classes:
    """Returns a backbone's cached features of the first `max_class_size` images of each class."""
    if not classes:
        return classes
    pixels_by_class = {name: classes[name][:max_class_size] for name in classes.names}
    cache_key = repr((classes.names, max_class_size, encoder.preprocessing))
    checksum = zlib.crc32(cache_key.encode(), zlib.crc32(classes.examples.data))

    def prepare_pixels(pixels: np.ndarray) -> np.ndarray:
        return encoder.prepare(Image.fromarray(pixels.squeeze()))

    features = cache.open_cached_classes(
        f"features-{checksum:08x}",
        encoder.weight_paths,
        lambda: _encode_by_class(pixels_by_class, prepare_pixels, encoder.embed),
        is_collective=encoder.has_backbone,
    )
    return cache.map_classes(features)
