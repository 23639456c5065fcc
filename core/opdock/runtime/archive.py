"""`.opdock` files: an uncompressed ZIP archive of a manifest and one block of tensors, which is mapped, not read."""

from __future__ import annotations

import io
import json
import logging
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from opdock.errors import BackendError, InputError, ModelError
from opdock.ir.dtypes import Array
from opdock.ir.mapped import MappedFile
from opdock.ir.source import SourceGraph
from opdock.plugin.backend import Precision
from opdock.plugin.buffer import ALIGNMENT
from opdock.runtime.encoding import Decoder, Encoder
from opdock.runtime.files import replacing
from opdock.runtime.hub import HUB, download
from opdock.runtime.target import Target, choose_targets, open_backends

# Raise it whenever an older release would misread a new file, and go on reading every earlier format.
FORMAT = 1
SUFFIX = ".opdock"

_MANIFEST, _TENSORS = "opdock.json", "opdock.tensors"
_ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and the extra field that follow it
_NAMES_NO_FILE = re.compile(r"[\w.-]+(:[\w:]+)?")
_DAMAGE = (
    zipfile.BadZipFile, struct.error, EOFError, RuntimeError, OSError,
    ArithmeticError, AttributeError, LookupError, TypeError, ValueError,
)  # fmt: skip

log = logging.getLogger("opdock")


@dataclass(frozen=True)
class _SavedTarget:
    address: str
    pins: dict[str, str]
    programs: dict[str, bytes]


def is_archive(source: object) -> bool:
    if isinstance(source, bytes):
        return source.startswith(_ZIP_MAGIC)
    return isinstance(source, str | os.PathLike) and (Path(source).suffix == SUFFIX or _starts_as_archive(Path(source)))


def _starts_as_archive(path: Path) -> bool:
    if not (os.access(path, os.R_OK) and path.is_file()):
        return False
    with path.open("rb") as file:
        return file.read(_LOCAL_HEADER.size + len(_TENSORS)).endswith(_TENSORS.encode())


def check_replaceable(path: str | os.PathLike[str]) -> None:
    if Path(path).is_file() and Path(path).stat().st_size and not is_archive(path):
        raise InputError(f"{path} is some other kind of file, so it will not be overwritten: end the name in {SUFFIX}")


def save(source: SourceGraph, targets: Sequence[Target], path: str | os.PathLike[str]) -> None:
    check_replaceable(path)
    with replacing(path) as file:
        _write(source, targets, file)


def load_arguments(source: SourceGraph, targets: Sequence[Target]) -> tuple[Any, ...]:
    """What `opdock.load` needs to make the same model in another process."""
    _write(source, targets, file := io.BytesIO())
    options, overrides = targets[0].options, targets[0].overrides
    return file.getvalue(), [str(target.backend) for target in targets], options.precision, options.threads, overrides


def _write(source: SourceGraph, targets: Sequence[Target], file: BinaryIO) -> None:
    source.check_files()
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open(zipfile.ZipInfo(_TENSORS), "w", force_zip64=True) as block:
            start = file.tell()

            def store(data: Array) -> int:
                block.write(bytes(-file.tell() % ALIGNMENT))
                offset = file.tell() - start
                block.write(data.data)
                return offset

            encoder = Encoder(store)
            manifest = {
                "format": FORMAT,
                "graph": encoder.graph(source),
                "precision": targets[0].options.precision,
                "targets": [
                    {
                        "backend": str(target.backend),
                        "pins": dict(target.options.kernels.pins),
                        "programs": {key: encoder.item(data) for key, data in sorted(target.options.saved.items())},
                    }
                    for target in targets
                ],
            }
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, allow_nan=False))


def load(
    source: str | os.PathLike[str] | bytes,
    backend: str | Sequence[str] | None,
    precision: Precision | None,
    threads: int | None,
    overrides: str | Sequence[str] | None,
) -> tuple[SourceGraph, list[Target]]:
    """Backends and precision are those of the file, unless the user names others."""
    if isinstance(source, str) and source.startswith(HUB):
        source = download(source)
    graph, saved_precision, saved = _read(source)
    if backend is None and not os.environ.get("OPDOCK_BACKEND"):
        usable = [target.address for target in saved if _opens(target.address)]
        backend = usable if len(usable) == len(saved) else [*usable, "cpu"]
    targets = choose_targets(backend, precision or saved_precision, threads, overrides)
    return graph, [_restored(target, saved) for target in targets]


def _read(source: str | os.PathLike[str] | bytes) -> tuple[SourceGraph, Precision, list[_SavedTarget]]:
    name = "the model" if isinstance(source, bytes) else str(source)
    files: tuple[MappedFile, ...] = () if isinstance(source, bytes) else (MappedFile(source),)
    data = np.frombuffer(source, np.uint8) if isinstance(source, bytes) else files[0].data
    try:
        with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
            members = {info.filename: info for info in archive.infolist()}
        if _MANIFEST not in members:
            raise ModelError(f"{name} is a ZIP archive, but neither an {SUFFIX} file nor an ONNX model")
        manifest = json.loads(_member(data, members[_MANIFEST]).tobytes())
        if manifest["format"] > FORMAT:
            raise ModelError(
                f"{name} has format {manifest['format']}, and this opdock reads up to {FORMAT}: upgrade opdock"
            )
        decoder = Decoder(_member(data, members[_TENSORS]))
        saved = [
            _SavedTarget(
                str(item["backend"]),
                dict(item["pins"]),
                {key: decoder.item(program) for key, program in item["programs"].items()},
            )
            for item in manifest["targets"]
        ]
        return replace(decoder.graph(manifest["graph"]), files=files), manifest["precision"], saved
    except _DAMAGE as error:
        raise ModelError(f"{name} is damaged, or not an {SUFFIX} file: {error}") from error


def _member(data: Array, info: zipfile.ZipInfo) -> Array:
    start = info.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(data.data, info.header_offset))
    contents = data[start : start + info.file_size]
    if zlib.crc32(contents.data) != info.CRC:
        raise ValueError(f"the checksum of {info.filename} is wrong")
    return contents


def _opens(address: str) -> bool:
    try:
        if not _NAMES_NO_FILE.fullmatch(address):
            raise BackendError("a model may not name a file to open, so pass it as the backend yourself")
        open_backends([address])
    except BackendError as error:
        log.warning("the model was saved for %r, and is planned again without it: %s", address, error)
        return False
    return True


def _restored(target: Target, saved: Sequence[_SavedTarget]) -> Target:
    """Tuning holds for the same device only. A backend's keys tell it which of its programs still fit."""
    for item in saved:
        if item.address.partition(":")[0] == target.backend.name:
            target.options.saved.update(item.programs)
    pins = next((item.pins for item in saved if item.address == str(target.backend)), {})
    return replace(target, options=replace(target.options, kernels=target.options.kernels.pinned(pins)))
