"""Where a model and its weights are stored."""

import os
import posixpath
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from opdock.errors import InputError, ModelError
from opdock.ir.dtypes import UINT8, Array
from opdock.ir.mapped import MappedFile
from opdock.onnx.wire import IN_PLACE, parse_model
from opdock.runtime.hub import HUB, download

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_NOT_MODELS = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive, as PyTorch checkpoints are",
    b"\x1f\x8b": "it is compressed with gzip",
    b"GGUF": "it is a GGUF file",
    b"<!DOCTYPE": "it is a web page",
    b"<!doctype": "it is a web page",
}


class StoredModel:
    """A parsed model, and the bytes that its tensors point at."""

    def __init__(self, source: ModelSource) -> None:
        self._address = source if isinstance(source, str) and source.startswith(HUB) else None
        self._path: Path | None = None
        self._data: dict[str, Array] = {}
        self.files: list[MappedFile] = []
        name = "the model given"
        if isinstance(source, str | os.PathLike):
            name = os.fspath(source)
            self._path = download(self._address) if self._address else Path(source)
            self._data[IN_PLACE] = self._open(self._path)
        elif isinstance(source, bytes | bytearray | memoryview):
            self._data[IN_PLACE] = np.frombuffer(bytes(source), UINT8)
        elif not isinstance(source, onnx.ModelProto):
            raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
        self.proto = source if isinstance(source, onnx.ModelProto) else _parsed(self._data[IN_PLACE], name)
        if not self.proto.graph.output:
            raise ModelError(f"{name} is not an ONNX model: it has no graph with outputs")

    def _open(self, path: Path) -> Array:
        file = MappedFile(path)
        if file.is_mapped:
            self.files.append(file)
        return file.data

    def external_data(self, location: str) -> Array:
        if location not in self._data:
            self._data[location] = self._open(self._confined(location))
        return self._data[location]

    def _confined(self, location: str) -> Path:
        if self._path is None:
            raise ModelError(f"its data is in the file {location!r}, so the model must be loaded by its path")
        outside = ModelError(f"its data is in {location!r}, which is outside the model's folder")
        if any(path.anchor or ".." in path.parts for path in (PurePosixPath(location), PureWindowsPath(location))):
            raise outside
        if self._address:
            return download(posixpath.join(posixpath.dirname(self._address), posixpath.normpath(location)))
        path = Path(os.path.realpath(self._path.parent / location))
        # In the Hugging Face cache, the model and its data are both links into one folder of blobs.
        if not path.is_relative_to(self._path.parent.resolve()) and path.parent != self._path.resolve().parent:
            raise outside
        return path


def _parsed(data: Array, name: str) -> onnx.ModelProto:
    start = data[:32].tobytes()
    try:
        for magic, reason in _NOT_MODELS.items():
            if start.startswith(magic):
                raise DecodeError(reason)
        if start[4:8] == b"ORTM":
            raise DecodeError("it is in ONNX Runtime's own format; use the .onnx file that it was made from")
        if not start:
            raise DecodeError("it is empty")
        return parse_model(data.data)
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX model: {error}") from error
