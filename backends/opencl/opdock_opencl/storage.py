"""What is kept on disk for a device: program binaries and the tuner's result."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from opdock.plugin import code_cache


def folder_of(device: cl.Device) -> Path:
    """A new driver starts a new folder."""
    identity = repr((device.platform.name, device.name, device.driver_version, device.max_compute_units))
    return code_cache.folder("opencl") / hashlib.sha256(identity.encode()).hexdigest()[:16]


def build(context: cl.Context, text: str, options: list[str], folder: Path) -> cl.Program:
    """A binary that is damaged, refused or unwritable costs only time. In PyOpenCL's own cache, that is an error."""
    (device,), file = context.devices, folder / f"{hashlib.sha256(repr((text, options)).encode()).hexdigest()}.bin"
    if (binary := code_cache.recall(file)) is not None:
        with suppress(cl.Error):
            (program := cl.Program(context, [device], [binary])).build(options)
            return program
    (program := cl.Program(cl._cl._Program(context, text))).build(options)
    # PoCL and NVIDIA keep binaries themselves, and PoCL would compile everything twice to hand one out.
    if not has_src_build_cache(device):
        with suppress(cl.Error):
            (binary,) = program.binaries
            code_cache.keep(file, binary)
    return program
