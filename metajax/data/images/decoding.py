"""Decoding of image files to upright, opaque 8-bit images."""

import contextlib
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence
from tqdm import tqdm

from metajax import parallel
from metajax.data.images import bit_depth
from metajax.data.images.preprocessing import PREPROCESSING_VERSION
from metajax.data.readers.files import File
from metajax.types import InputError

MAX_PIXELS = 250_000_000  # The largest phone cameras give 200 million.
if Image.MAX_IMAGE_PIXELS:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

# Pillow has other decoders too, but they are rarely used, and some start subprocesses.
_FORMAT_BY_SUFFIX = Image.registered_extensions()
_FORMATS = sorted(
    {"PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM"} & {*_FORMAT_BY_SUFFIX.values()}
)
_SUFFIXES = {suffix for suffix, name in _FORMAT_BY_SUFFIX.items() if name in _FORMATS}
# These count as images so that they raise an unsupported-format error and are not skipped.
_SUFFIXES |= set(
    """.avif .heic .heif .jxl .jp2 .svg .psd .xcf .eps .ico .tga .exr .dcm
    .dng .cr2 .cr3 .nef .arw .orf .raf .rw2 .raw""".split()
)
_AUXILIARY_SUBFILE = 0b101  # TIFF's NewSubfileType bits for a reduced copy and for a mask.
_MIN_LIGHT_LEVEL = 208  # Content at least this bright in every channel is invisible on white.


def _open_image(file: File) -> ImageFile.ImageFile:
    """Parses the file's header. The pixels are decoded lazily."""
    return Image.open(io.BytesIO(file.read()), formats=_FORMATS)


def is_image(file: File) -> bool:
    """Returns whether the file has an image suffix or, without a suffix, an image header."""
    if suffix := file.path.suffix:
        return suffix.lower() in _SUFFIXES
    try:
        return bool(_open_image(file))
    except Exception as error:  # A corrupt image counts, so that decoding it reports its path.
        return not isinstance(error, Image.UnidentifiedImageError)


@contextlib.contextmanager
def _convert_decoder_errors() -> Iterator[None]:
    """Converts the exceptions that Pillow and zipfile raise on corrupt input to `InputError`."""
    try:
        yield
    except (InputError, Image.DecompressionBombError, Image.DecompressionBombWarning, MemoryError):
        raise
    except Image.UnidentifiedImageError as error:
        formats = ", ".join(_FORMATS)
        raise InputError(
            f"expected one of the formats {formats}; got a corrupt file or another format."
        ) from error
    except Exception as error:
        raise InputError(
            f"the file is corrupt or unreadable ({type(error).__name__}: {error})"
        ) from error


def _choose_background(image: Image.Image) -> str:
    """Returns white, or black for an RGBA image of light content on mostly transparent pixels."""
    pixels = np.asarray(image)
    visible = pixels[pixels[..., 3] > pixels[..., 3].max() // 2, :3]
    is_sparse = 0 < len(visible) < 0.6 * image.width * image.height
    return "black" if is_sparse and (visible.min(-1) >= _MIN_LIGHT_LEVEL).mean() > 0.9 else "white"


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Returns `image` transposed by the EXIF `orientation`, without modifying the argument."""
    if orientation not in range(2, 9):
        return image  # A copy would lose the JPEG quantisation tables that identify duplicates.
    # `exif_transpose` serialises all tags again and fails on a malformed one, so remove the others.
    image = image.copy()
    image.info.clear()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


@_convert_decoder_errors()
def normalize_image(image: Image.Image, preprocessing: int = PREPROCESSING_VERSION) -> Image.Image:
    """Applies the EXIF orientation, composites transparency, and converts to mode L or RGB."""
    image.load()  # For a TIFF, this applies and removes the orientation tag.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if image.mode.startswith(("I", "F")):
        image = bit_depth.convert_grayscale(image, preprocessing)
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        background = "white" if preprocessing == 1 else _choose_background(image)
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    image = _apply_orientation(image, orientation)
    # Pillow never filters 1-bit or palette images when it resizes them.
    return (
        image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")
    )


def _seek_only_page(image: Image.Image) -> None:
    """Selects a TIFF's one page, among its thumbnails, pyramid levels and masks."""
    page_indices = [
        index
        for index, frame in enumerate(ImageSequence.Iterator(image))
        if not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & _AUXILIARY_SUBFILE
    ]
    if len(page_indices) > 1:
        raise InputError(
            f"expected 1 page; got {len(page_indices)} pages. Save each page as its own file."
        )
    image.seek(min(page_indices, default=0))


@_convert_decoder_errors()
def _decode_file(file: File, side: int, limit: int, preprocessing: int) -> Image.Image:
    image = _open_image(file)
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        _seek_only_page(image)
    if image.width * image.height > limit:
        raise Image.DecompressionBombError
    if side:
        image.draft(None, (side, side))
    if preprocessing > 1 and bit_depth.is_deep_color(image):
        low_byte_image = _open_image(file)
        low_byte_image.seek(image.tell())
        return normalize_image(bit_depth.convert_color(image, low_byte_image), preprocessing)
    return normalize_image(image, preprocessing)


def decode_image[T](
    file: File,
    prepare: Callable[[Image.Image], T],
    side: int = 0,
    limit: int = MAX_PIXELS,
    preprocessing: int = PREPROCESSING_VERSION,
) -> T:
    """Returns `prepare` of the decoded, normalised image. Each `InputError` names the file.

    Args:
        side: the minimum side length at which a large JPEG may be decoded. 0 decodes it at full
            resolution.
        limit: the maximum pixel count.
    """
    try:
        return prepare(_decode_file(file, side, limit, preprocessing))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"{file.path} exceeds the limit of {limit:,} pixels.") from error
    except InputError as error:
        raise InputError(f"Cannot read the image {file.path}: {error}") from error


def resize_image(
    image: Image.Image, size: int, channels: int, antialias: bool = True
) -> np.ndarray:
    """Resizes the whole image to uint8 `(size, size, channels)`, ignoring its aspect ratio.

    Args:
        antialias: selects a Lanczos filter instead of nearest-neighbour resampling.
    """
    resampling = Image.Resampling.LANCZOS if antialias else Image.Resampling.NEAREST
    resized = image.convert("L" if channels == 1 else "RGB").resize((size, size), resampling)
    return np.asarray(resized).reshape(size, size, channels)


def read_resized_image(file: File, size: int, channels: int) -> np.ndarray:
    """Decodes `file` and resizes it to uint8 `(size, size, channels)`."""
    return decode_image(file, lambda image: resize_image(image, size, channels))


def create_decoder_pool(max_workers: int = 16) -> ThreadPoolExecutor:
    """Returns a pool of at most one thread per core; more would only increase memory use."""
    return ThreadPoolExecutor(min(parallel.get_cpu_count(), max_workers))


def read_classes(
    classes: dict[str, list[File]], decode: Callable[[File], np.ndarray], is_low_resolution: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each class's name and stacked images, decoded in a thread pool."""
    # Python overhead dominates at low resolution, so more threads would only contend for the GIL.
    pool = create_decoder_pool(1) if is_low_resolution else create_decoder_pool()
    try:
        decoded = pool.map(
            lambda class_files: np.stack([decode(file) for file in class_files]), classes.values()
        )
        progress_bar = tqdm(decoded, "Decoding", len(classes), unit="class", leave=False)
        yield from zip(classes, progress_bar, strict=True)
    finally:
        pool.shutdown(cancel_futures=True)
