"""Arrays that stay in a file, and whose rows compiled code reads through a host callback."""

import dataclasses
import functools
import itertools
import logging
import math
import os
import weakref
import zlib
from typing import BinaryIO

import jax
import numpy as np
from numpy.typing import DTypeLike

from metajax.types import Shape

BLOCK_BYTES = 2**22  # The most that a pass over a whole file holds at once.


class ArrayFile:
    """An open file that starts with C-ordered rows. It stays readable if its path is deleted.

    Attributes:
        checksum: the CRC-32 of all `shape[0]` rows.
    """

    def __init__(self, file: BinaryIO, shape: Shape, dtype: DTypeLike, checksum: int) -> None:
        self.shape, self.dtype, self.checksum = shape, np.dtype(dtype), checksum
        self.row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def map_rows(self) -> np.ndarray:
        """Returns a read-only memory map of all rows."""
        with open(self._descriptor, "rb", closefd=False) as file:
            return np.asarray(np.memmap(file, self.dtype, "r", shape=self.shape))

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns a copy of `rows`. Unlike a memory map, it leaves no pages in the process."""
        result = np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        buffer, offsets = result.reshape(-1).view(np.uint8).data, rows.ravel() * self.row_bytes
        # Consecutive rows take one system call.
        starts = np.flatnonzero(np.diff(rows.ravel(), prepend=-2) != 1).tolist()
        requests = [
            (int(offsets[start]), buffer[start * self.row_bytes : end * self.row_bytes])
            for start, end in itertools.pairwise([*starts, rows.size])
        ]
        if hasattr(os, "posix_fadvise"):  # The kernel then serves all requests concurrently.
            for offset, target in requests:
                os.posix_fadvise(self._descriptor, offset, len(target), os.POSIX_FADV_WILLNEED)
        for offset, target in requests:
            while target:
                if not (byte_count := os.preadv(self._descriptor, [target], offset)):
                    raise OSError(
                        f"Expected {self.shape[0] * self.row_bytes} bytes of cached rows; "
                        f"got the end of the file at offset {offset}."
                    )
                offset, target = offset + byte_count, target[byte_count:]
        return result


@dataclasses.dataclass(frozen=True, eq=False)
class DiskArray:
    """Selected rows of a file. Indexing the first axis reads nothing; `np.asarray` reads them."""

    file: ArrayFile
    rows: np.ndarray

    @property
    def shape(self) -> Shape:
        """The shape of the selection."""
        return (*self.rows.shape, *self.file.shape[1:])

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self.file.dtype

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the selection on disk."""
        return self.size * self.dtype.itemsize

    @functools.cached_property
    def checksum(self) -> int:
        """The CRC-32 of the selected rows."""
        is_whole_file = np.array_equal(self.rows, np.arange(self.file.shape[0]))
        return self.file.checksum if is_whole_file else update_checksum(self, 0)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int | slice | np.ndarray) -> "DiskArray":
        return DiskArray(self.file, np.asarray(self.rows[index]))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.file.read_rows(self.rows), dtype)


def update_checksum(array: np.ndarray | DiskArray, checksum: int) -> int:
    """Continues the CRC-32 `checksum` over the rows of `array`, in bounded memory."""
    block_size = max(1, BLOCK_BYTES * len(array) // max(1, array.nbytes))
    for start in range(0, len(array), block_size):
        checksum = zlib.crc32(
            np.ascontiguousarray(array[start : start + block_size]).data, checksum
        )
    return checksum


def compute_checksum(array: np.ndarray | DiskArray) -> int:
    """Returns the CRC-32 of the rows of `array`."""
    return array.checksum if isinstance(array, DiskArray) else update_checksum(array, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowReader:
    """A `DiskArray` as an argument of compiled code.

    Attributes:
        identifier: its only leaf, so that a run's fingerprint changes with the selected rows.
    """

    identifier: jax.Array | np.uint32
    array: DiskArray = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_array(cls, array: DiskArray) -> "RowReader":
        """Returns the reader of `array`, without reading any row."""
        return cls(np.uint32(zlib.crc32(array.rows.tobytes(), array.file.checksum)), array)

    def take_rows(self, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns `array[indices]` for `(count,)` indices, and whether the read succeeded.

        Under `vmap`, one callback reads the rows of all tasks.
        """
        array = self.array

        def read_rows(values: jax.Array) -> tuple[np.ndarray, np.ndarray]:
            selection, task_shape = array[np.asarray(values)], values.shape[:-1]
            try:
                return np.asarray(selection), np.ones(task_shape, bool)
            except OSError as error:  # If it raised, the other devices would wait for this one.
                logging.error("Could not read a task from the cache, so it is NaN: %s", error)
                return np.zeros(selection.shape, array.dtype), np.zeros(task_shape, bool)

        result_shapes = (
            jax.ShapeDtypeStruct((len(indices), *array.shape[1:]), array.dtype),
            jax.ShapeDtypeStruct((), bool),
        )
        return jax.pure_callback(read_rows, result_shapes, indices, vmap_method="expand_dims")
