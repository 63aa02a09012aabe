"""The cache directory, and the size-limited cache of decoded images in it."""

import contextlib
import dataclasses
import errno
import hashlib
import itertools
import json
import logging
import os
import secrets
import shutil
import struct
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import platformdirs
from jax.experimental import multihost_utils

from metajax.data.disk_arrays import BLOCK_BYTES, ArrayFile, DiskArray
from metajax.data.tasks.episodes import Classes
from metajax.types import InputError

_CACHE_FORMAT_VERSION = 3  # Increment it whenever an unchanged source decodes to other pixels.
_DEFAULT_LIMIT_GB = 20
# A directory has two entries: duplicate checks and inputs. Beyond the limit, each would otherwise
# evict the other at every start.
_PROTECTED_ENTRY_COUNT = 2
_ABANDONED_AFTER_SECONDS = 24 * 3600
# An entry is one file: the examples, a JSON index, then the index's offset and a CRC-32 of both.
_FOOTER = struct.Struct("<QI")
_MAX_INDEX_BYTES = 2**30  # A corrupt offset must not read the examples into memory.
_DIRECTORY_ENTRY_PATTERNS = ("*-" + "[0-9a-f]" * 16 + "/", "temporary-*/")  # Format version 2.

type NamedArrays = Iterable[tuple[str, np.ndarray]]


def get_cache_directory() -> Path:
    """Returns `$METAJAX_CACHE` if it is set, and otherwise the platform's cache directory."""
    return Path(os.environ.get("METAJAX_CACHE") or platformdirs.user_cache_dir("metajax"))


def read_size_variable(name: str, default: float) -> float:
    """Returns the non-negative number in the environment variable `name`, or `default`."""
    text = os.environ.get(name) or default
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise InputError(f"Expected {name} to be a number >= 0; got {text!r}.")


def compute_digest(values: Iterable[object]) -> str:
    """Returns 16 hexadecimal digits that identify the sequence `values`, in constant memory."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(f"{value!a}\n".encode())
    return digest.hexdigest()[:16]


class _SourceSummary(NamedTuple):
    directory_digest: str
    path_digest: str
    metadata_digest: str
    change_time: float


def _summarize_sources(sources: Iterable[Path]) -> _SourceSummary:
    """Hashes the files' paths, sizes and timestamps in one pass, and keeps nothing per file."""
    path_hash, metadata_hash = hashlib.sha256(), hashlib.sha256(b"%d" % _CACHE_FORMAT_VERSION)
    directories, change_time = set(), 0.0
    for source, _ in itertools.groupby(sources):  # The members of a zip repeat their source.
        path, stat = str(source.absolute()), source.stat()
        path_hash.update(ascii(path).encode())
        metadata_hash.update(ascii((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
        directories.add(os.path.dirname(path))
        change_time = max(change_time, stat.st_ctime)
    return _SourceSummary(
        compute_digest([sorted(directories)]),
        path_hash.hexdigest()[:16],
        metadata_hash.hexdigest()[:16],
        # A directory's time covers added and removed files, which give an entry another name.
        max([change_time, *(os.stat(directory).st_ctime for directory in directories)]),
    )


def open_cached_classes(
    name: str,
    sources: Iterable[Path],
    decode: Callable[[], NamedArrays],
    byte_count: int = 0,
    is_collective: bool = False,
) -> Classes:
    """Returns classes with a `DiskArray`; calls `decode` if the entry is missing, stale or corrupt.

    Each array is written as it is yielded, so the data is never in memory at once. Concurrent jobs
    need no lock: an entry appears by an atomic rename, and an open file outlives its name.

    Args:
        name: with the paths of `sources`, it identifies the entry.
        sources: the files whose sizes and timestamps must be those that the entry recorded.
        decode: yields a class's name and `(examples, ...)` array. Consecutive arrays with one name
            form one class.
        byte_count: the expected size of the entry, if known, to detect a full disk before decoding.
        is_collective: `decode` computes on the devices of all processes, so if one process lacks
            the entry, all of them call it.
    """
    byte_limit = read_size_variable("METAJAX_CACHE_LIMIT_GB", _DEFAULT_LIMIT_GB) * 1e9
    prefix, path_digest, source_digest, change_time = _summarize_sources(sources)
    entry_name = f"{prefix}-{name}-{path_digest}.entry"
    entry_path = get_cache_directory().absolute() / "decoded" / entry_name
    classes = None
    with contextlib.suppress(OSError, ValueError), entry_path.open("rb") as entry_file:
        classes = _read_entry(entry_file, source_digest)
        with contextlib.suppress(OSError):  # Another user's entry can be read-only.
            os.utime(entry_path)  # The modification time records the last use.
    if is_collective and multihost_utils.process_allgather(np.array(classes is None)).any():
        classes = None
    if classes is not None:
        return classes
    with _create_entry_file(entry_path, byte_count) as file:
        _write_entry(file, source_digest, decode())
        classes = _read_entry(file, source_digest)
    _evict_entries(entry_path, prefix, change_time, byte_limit)
    return classes


def map_classes(classes: Classes) -> Classes:
    """Returns a result of `open_cached_classes` with its examples as a memory map."""
    return dataclasses.replace(classes, examples=classes.examples.file.map_rows())


def load_cached_classes(
    name: str, sources: Iterable[Path], decode: Callable[[], NamedArrays]
) -> Classes:
    """Returns `open_cached_classes` with memory-mapped examples."""
    return map_classes(open_cached_classes(name, sources, decode))


def _read_entry(file: BinaryIO, source_digest: str) -> Classes:
    """Opens an entry, or raises `ValueError` if it is corrupt or stale."""
    footer_offset = file.seek(max(0, file.seek(0, os.SEEK_END) - _FOOTER.size))
    offset, checksum = _FOOTER.unpack(file.read().rjust(_FOOTER.size))
    if not 0 <= footer_offset - offset <= _MAX_INDEX_BYTES:
        raise ValueError(f"Expected the index shortly before offset {footer_offset}; got {offset}.")
    file.seek(0)
    examples_checksum = 0
    for start in range(0, offset, BLOCK_BYTES):
        block = file.read(min(BLOCK_BYTES, offset - start))
        examples_checksum = zlib.crc32(block, examples_checksum)
    index_bytes = file.read(footer_offset - offset)
    if (actual_checksum := zlib.crc32(index_bytes, examples_checksum)) != checksum:
        raise ValueError(f"Expected the cache entry's CRC-32 {checksum}; got {actual_checksum}.")
    index = json.loads(index_bytes)
    if index["sources"] != source_digest:
        raise ValueError(f"Expected the source digest {source_digest}; got {index['sources']}.")
    shape = (sum(index["sizes"]), *index["shape"])
    array_file = ArrayFile(file, shape, index["dtype"], examples_checksum)
    examples = DiskArray(array_file, np.arange(shape[0], dtype=np.int64))
    return Classes.from_sizes(index["names"], examples, index["sizes"])


def _write_entry(file: BinaryIO, source_digest: str, classes: NamedArrays) -> None:
    names, sizes, checksum = [], [], 0
    for name, blocks in itertools.groupby(classes, lambda block: block[0]):
        names.append(name)
        sizes.append(0)
        for _, images in blocks:
            pixels = images.tobytes()
            file.write(pixels)
            checksum = zlib.crc32(pixels, checksum)
            sizes[-1] += len(images)
    layout = {"names": names, "sizes": sizes, "shape": images.shape[1:], "dtype": images.dtype.name}
    index = json.dumps({"sources": source_digest, **layout}).encode()
    file.write(index + _FOOTER.pack(file.tell(), zlib.crc32(index, checksum)))
    file.flush()


@contextlib.contextmanager
def _report_full_disk(directory: Path, byte_count: int) -> Iterator[None]:
    """Raises an `OSError` with a remedy if `directory` lacks `byte_count` bytes, or fills up."""
    remedy = "Free some space, or set METAJAX_CACHE to a directory on a larger disk."
    usage = shutil.disk_usage(directory)
    if usage.total and usage.free < byte_count:  # Some network file systems report only zeros.
        raise OSError(
            f"Expected {byte_count / 1e9:.3g} GB of free disk space in {directory} for the decoded "
            f"images; got {usage.free / 1e9:.3g} GB. {remedy}"
        )
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"Could not write the decoded images to {directory}: {error.strerror}. {remedy}"
        ) from error


@contextlib.contextmanager
def _create_entry_file(entry_path: Path, byte_count: int) -> Iterator[BinaryIO]:
    """Yields a readable file that replaces `entry_path` afterwards, where permissions allow it."""
    directory = entry_path.parent
    temporary_path = directory / f"{secrets.token_hex(8)}.temporary"
    with contextlib.ExitStack() as stack:
        file: BinaryIO
        try:
            directory.mkdir(parents=True, exist_ok=True)
            # Unlike `tempfile`, `open` follows the umask.
            file = stack.enter_context(temporary_path.open("x+b"))
            stack.callback(temporary_path.unlink, missing_ok=True)
        except OSError as error:
            logging.warning("Decoding without a cache (%s). Set METAJAX_CACHE to move it.", error)
            directory = Path(tempfile.gettempdir())
            file = stack.enter_context(tempfile.TemporaryFile())
        with _report_full_disk(directory, byte_count), file:  # Closing repeats a failed write.
            yield file
        with contextlib.suppress(OSError):
            temporary_path.replace(entry_path)


def _list_files(directory: Path, pattern: str) -> list[tuple[float, int, Path]]:
    """Returns the modification time, size and path of each matching file, newest first."""
    files = []
    for path in directory.glob(pattern):
        with contextlib.suppress(OSError):  # A concurrent job can delete it.
            stat = path.stat()
            files.append((stat.st_mtime, stat.st_size, path))
    return sorted(files, reverse=True)


def _evict_entries(new_entry: Path, prefix: str, change_time: float, byte_limit: float) -> None:
    """Deletes superseded entries, abandoned files, and the least recently used beyond the limit.

    An entry is superseded if it has the source directories of `new_entry`, and so its `prefix`, and
    was last used before they changed at `change_time`. `new_entry` always stays, and the
    limit spares the entry that was used before it.
    """
    directory = new_entry.parent
    entries = sorted(_list_files(directory, "*.entry"), key=lambda entry: entry[2] != new_entry)
    evicted_paths = [
        path
        for write_time, _, path in _list_files(directory, "*.temporary")
        if write_time < time.time() - _ABANDONED_AFTER_SECONDS
    ]
    total_size = kept_count = 0
    for use_time, size, path in entries:
        is_superseded = path.name.startswith(prefix) and use_time < change_time
        is_beyond_limit = kept_count >= _PROTECTED_ENTRY_COUNT and total_size + size > byte_limit
        if path != new_entry and (is_superseded or is_beyond_limit):
            evicted_paths.append(path)
        else:
            total_size, kept_count = total_size + size, kept_count + 1
    for path in evicted_paths:
        with contextlib.suppress(OSError):
            path.unlink()
    for pattern in _DIRECTORY_ENTRY_PATTERNS:
        for path in directory.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)
