"""Files whose weights are used where they lie."""

import mmap
import os
import stat
import weakref
from pathlib import Path

import numpy as np

from opdock.errors import ModelError
from opdock.ir.dtypes import UINT8, Array

SMALLEST_MAPPED = 16 << 20


class MappedFile:
    """A file's bytes, read-only. A small file is read instead, and its model then no longer depends on it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._mapping: mmap.mmap | None = None
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise ModelError(f"cannot read {self.path}: it is not a file")
            self._descriptor = os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            close = weakref.finalize(self, os.close, self._descriptor)
            self._version = self._current_version()
            if self._version[0] >= SMALLEST_MAPPED:
                self._mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            else:
                close()
            self.data: Array = np.frombuffer(self._mapping or self.path.read_bytes(), UINT8)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {self.path}: {getattr(error, 'strerror', None) or error}") from error

    @property
    def is_mapped(self) -> bool:
        return self._mapping is not None

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def check(self) -> None:
        """A mapping shows later writes, and reading it past a new end of file would end the process."""
        if self._mapping is not None and self._current_version() != self._version:
            raise ModelError(f"{self.path} was overwritten while its weights were in use; load the model again")

    def release(self) -> None:
        """Takes the pages out of resident memory. Those that are read again come back from the file."""
        if self._mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)
