"""Detection of duplicate images by their full-resolution pixels, in any file format.

Two images are duplicates if their pixels are equal, or if one is a JPEG that results from encoding
the other with that JPEG's quantisation tables. There is no similarity threshold, so images that are
only similar stay distinct.
"""

import hashlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from PIL import Image, JpegImagePlugin
from tqdm import tqdm

from metajax.data import cache
from metajax.data.images import decoding
from metajax.data.readers.files import File
from metajax.types import InputError

_DIGEST_SIZE = 16
_THUMBNAIL_SIDE = 4
_REDUCED_SIDE = 128  # Bounds the memory of the conversion to float.
# JPEG at quality 20 moves the mean of an 8x8 block by up to 2.5 levels, and clipping adds to that.
_MAX_THUMBNAIL_ERROR = 8
_GRID_CELL_SIZES = (2, 4, 8, 16, 32, 64) * 4
_NEIGHBOR_COUNT = 4
_MAX_CANDIDATES = 4
_ITEMS_PER_BLOCK = 256
_PAIRS_PER_BLOCK = 2**12

# Structured arrays take a fraction of the memory of a Python object for each image.
_FINGERPRINT = np.dtype(
    [
        ("digest", f"V{_DIGEST_SIZE}"),
        ("size", np.int32, 2),
        ("thumbnail", np.float32, _THUMBNAIL_SIDE**2),
        ("is_jpeg", bool),
    ]
)
_IDENTITY = np.dtype([("digest", f"V{_DIGEST_SIZE}"), ("is_reencoded", bool)])

type Identities = np.ndarray
"""A record for each image. Duplicates share `"digest"`, the hash of their original's pixels."""


def _compute_digest(image: Image.Image) -> bytes:
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.convert("RGB").tobytes())
    return digest.digest()[:_DIGEST_SIZE]


def _compute_fingerprint(image: Image.Image) -> tuple[bytes, tuple[int, int], np.ndarray, bool]:
    luma = image.convert("L").reduce(max(1, min(image.size) // _REDUCED_SIDE)).convert("F")
    thumbnail = luma.resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX)
    is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
    return _compute_digest(image), image.size, np.asarray(thumbnail).ravel(), is_jpeg


def _reencode_with_jpeg_tables(
    image: Image.Image, jpeg: JpegImagePlugin.JpegImageFile
) -> Image.Image:
    buffer, subsampling = io.BytesIO(), JpegImagePlugin.get_sampling(jpeg)
    image.convert(jpeg.mode).save(
        buffer, "JPEG", qtables=jpeg.quantization, subsampling=subsampling
    )
    return Image.open(buffer)


def _compute_distances(pairs: np.ndarray, thumbnails: np.ndarray, order: float) -> np.ndarray:
    """Returns the norm of each pair's difference, in blocks that bound the temporary arrays."""
    blocks = np.array_split(pairs, 1 + len(pairs) // _PAIRS_PER_BLOCK)
    return np.concatenate(
        [np.linalg.norm(thumbnails[x[:, 0]] - thumbnails[x[:, 1]], order, axis=1) for x in blocks]
    )


def _select_nearest_pairs(pairs: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Keeps the `_MAX_CANDIDATES` nearest distinct pairs for each first index, nearest first."""
    distances = _compute_distances(pairs, thumbnails, 2)
    pairs = pairs[np.lexsort((pairs[:, 1], distances, pairs[:, 0]))]
    pairs = pairs[np.diff(pairs, axis=0, prepend=-1).any(1)]
    ranks = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
    return pairs[ranks < _MAX_CANDIDATES]


def _find_candidates(fingerprints: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Pairs each JPEG in `indices` with those of its size and nearest thumbnails, nearest first.

    This is locality-sensitive hashing: sorting by the cells of a randomly shifted grid makes near
    thumbnails adjacent, so each image is compared with a constant number of others.
    """
    is_jpeg = fingerprints["is_jpeg"][indices]
    nearest_pairs: np.ndarray = np.empty((0, 2), np.int32)
    if not is_jpeg.any():
        return nearest_pairs
    thumbnails = fingerprints["thumbnail"][indices]
    _, size_ids = np.unique(fingerprints["size"][indices], axis=0, return_inverse=True)
    rng = np.random.RandomState(0)
    for cell_size in _GRID_CELL_SIZES:
        cells = [(column / cell_size + rng.rand(1)).astype(np.uint8) for column in thumbnails.T]
        projection = np.einsum("ij,j->i", thumbnails, rng.randn(thumbnails.shape[1]))
        order = np.lexsort((projection, *rng.permutation(cells), size_ids)).astype(np.int32)
        pair_batches = [nearest_pairs]
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            pairs = np.stack([order[:-offset], order[offset:]], 1)
            pairs = pairs[size_ids[pairs[:, 0]] == size_ids[pairs[:, 1]]]
            pairs = pairs[_compute_distances(pairs, thumbnails, np.inf) <= _MAX_THUMBNAIL_ERROR]
            pair_batches += [ordered[is_jpeg[ordered[:, 0]]] for ordered in (pairs, pairs[:, ::-1])]
        nearest_pairs = _select_nearest_pairs(np.concatenate(pair_batches), thumbnails)
    return indices[nearest_pairs]


def _map_in_blocks[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Maps in a thread pool. `Executor.map` alone would hold a future for every item."""
    with decoding.create_decoder_pool() as pool:
        for block in itertools.batched(items, _ITEMS_PER_BLOCK):
            yield from pool.map(function, block)


def _select_one_per_digest(digests: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Returns the last index in `order` of each digest, in the order of first occurrence."""
    _, first_positions = np.unique(digests[order], return_index=True)
    _, reversed_positions = np.unique(digests[order[::-1]], return_index=True)
    return order[::-1][reversed_positions[first_positions.argsort()]]


def identify_images[T](
    items: Sequence[T], decode: Callable[[T], Image.Image], progress: bool = False
) -> Identities:
    """Returns each item's identity, with a bounded number of `decode` calls per item."""
    records = _map_in_blocks(lambda item: _compute_fingerprint(decode(item)), items)
    bar = tqdm(
        records, "Finding duplicates", len(items), unit="image", leave=False, disable=not progress
    )
    fingerprints = np.fromiter(bar, _FINGERPRINT)
    digests = fingerprints["digest"]
    # One index for each digest: a JPEG's where there is one, since only it has the tables.
    indices = _select_one_per_digest(digests, fingerprints["is_jpeg"].argsort(kind="stable"))
    pairs = _find_candidates(fingerprints, indices)

    def find_source(jpeg_pairs: list[np.ndarray]) -> tuple[bytes, bytes | None]:
        index = jpeg_pairs[0][0]
        jpeg, digest = decode(items[index]), digests[index].tobytes()
        assert isinstance(jpeg, JpegImagePlugin.JpegImageFile)
        for _, other_index in jpeg_pairs:
            reencoded = _reencode_with_jpeg_tables(decode(items[other_index]), jpeg)
            if _compute_digest(reencoded) == digest:
                return digest, digests[other_index].tobytes()
        return digest, None

    parents: dict[bytes, bytes] = {}

    def find_original(digest: bytes) -> bytes:
        while digest in parents:
            digest = parents[digest]
        return digest

    groups = (list(group) for _, group in itertools.groupby(pairs, lambda pair: pair[0]))
    for digest, source in _map_in_blocks(find_source, groups):
        if source and (original := find_original(source)) != digest:
            parents[digest] = original
    identities = ((find_original(digest), digest in parents) for digest in map(bytes, digests))
    return np.fromiter(identities, _IDENTITY)


def identify_files(classes: dict[str, list[File]]) -> dict[str, Identities]:
    """Returns `identify_images` of each class's files, cached until one of them changes."""
    all_files = [file for class_files in classes.values() for file in class_files]

    def compute_rows() -> Iterator[tuple[str, np.ndarray]]:
        identities = identify_images(all_files, decode_file, progress=True)
        yield "", identities[:, None].view(np.uint8)

    name = f"identities-{cache.compute_digest(file.location for file in all_files)}"
    entry = cache.load_cached_classes(name, (file.source for file in all_files), compute_rows)
    class_ends = np.cumsum([len(class_files) for class_files in classes.values()])
    identities = entry.examples.view(_IDENTITY)[:, 0]
    return dict(zip(classes, np.split(identities, class_ends[:-1]), strict=True))


def decode_file(file: File) -> Image.Image:
    """Decodes `file` at full resolution."""
    return decoding.decode_image(file, lambda image: image)


def select_distinct(
    identities: Identities, class_names: Sequence[str], item_names: Sequence[str]
) -> list[int]:
    """Returns the index of one copy of each image, the original where possible, in order.

    Raises `InputError` if an image is in two classes, and so under two labels or in two parts.
    """
    order = identities["is_reencoded"].argsort(kind="stable")
    _, positions, groups = np.unique(
        identities["digest"][order], return_index=True, return_inverse=True
    )
    distinct_indices = order[positions]
    for first_index, index in zip(distinct_indices[groups], order, strict=True):
        if class_names[first_index] != class_names[index]:
            raise InputError(
                f"{item_names[first_index]} and {item_names[index]} are the same image. Expected "
                f"it in one class; got {class_names[first_index]!r} and {class_names[index]!r}. "
                "Remove one of them."
            )
    return np.sort(distinct_indices).tolist()
