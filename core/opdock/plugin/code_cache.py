"""Compiled code that backends keep on disk. A cache that is damaged, shared or read-only costs only time."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs


def folder(backend: str) -> Path:
    return Path(os.environ.get("OPDOCK_CACHE") or platformdirs.user_cache_path("opdock")) / backend


def write_whole(file: Path, contents: bytes) -> None:
    """Other processes see all of it or none."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as unfinished:
        unfinished.write(contents)
    Path(unfinished.name).replace(file)


def _checksum(file: Path, contents: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + contents).digest()


def keep(file: Path, contents: bytes) -> None:
    with suppress(OSError):
        write_whole(file, _checksum(file, contents) + contents)


def recall(file: Path) -> bytes | None:
    """Only what this user kept under this name, and kept whole, is trusted."""
    with suppress(OSError), file.open("rb") as stream:
        checksum, contents = stream.read(hashlib.sha256().digest_size), stream.read()
        if os.fstat(stream.fileno()).st_uid == os.getuid() and checksum == _checksum(file, contents):
            return contents
    return None
