"""What is kept on disk for a device: program binaries and the tuner's result."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

_CHECKSUM_BYTES = 32


def folder_of(device: cl.Device) -> Path:
    """A new driver starts a new folder."""
    identity = repr((device.platform.name, device.name, device.driver_version, device.max_compute_units))
    caches = Path(os.environ.get("OPDOCK_CACHE") or platformdirs.user_cache_path("opdock"))
    return caches / "opencl" / hashlib.sha256(identity.encode()).hexdigest()[:16]


def write_whole(file: Path, contents: bytes) -> None:
    """Other processes see all of it or none."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as unfinished:
        unfinished.write(contents)
    Path(unfinished.name).replace(file)


def build(context: cl.Context, text: str, options: list[str], folder: Path) -> cl.Program:
    """A binary that is damaged, refused or unwritable costs only time. In PyOpenCL's own cache, that is an error."""
    (device,), file = context.devices, folder / f"{hashlib.sha256(repr((text, options)).encode()).hexdigest()}.bin"
    with suppress(OSError, cl.Error):
        stored = file.read_bytes()
        checksum, binary = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(binary).digest() == checksum:
            (program := cl.Program(context, [device], [binary])).build(options)
            return program
    (program := cl.Program(cl._cl._Program(context, text))).build(options)
    # PoCL and NVIDIA keep binaries themselves, and PoCL would compile everything twice to hand one out.
    if not has_src_build_cache(device):
        with suppress(OSError, cl.Error):
            (binary,) = program.binaries
            write_whole(file, hashlib.sha256(binary).digest() + binary)
    return program
