"""Tensors in the files that people have. No reader runs a pickle."""

import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from opdock.errors import InputError
from opdock.runtime.files import replacing
from opdock.tools.jsonable import to_json


def read_tensors(path: Path) -> dict[str, Any]:
    """Arrays, or JSON's nested lists, by name. A tensor without a name is under the empty one."""
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise InputError(f"cannot read inputs from {path}: its name must end in {', '.join(_READERS)}")
    try:
        return reader(path)
    except OSError as error:
        raise InputError(f"cannot read inputs from {path}: {error.strerror or error}") from error
    except (ValueError, TypeError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a readable {path.suffix} file: {error}") from error


def _read_numpy(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)


def _read_safetensors(path: Path) -> dict[str, Any]:
    import safetensors.numpy

    try:
        return dict(safetensors.numpy.load_file(path))
    except safetensors.SafetensorError as error:
        raise ValueError(error) from error


def _read_tensor_proto(path: Path) -> dict[str, Any]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        proto = onnx.load_tensor(path, "protobuf")
    except DecodeError as error:
        raise ValueError(error) from error
    if onnx.external_data_helper.uses_external_data(proto):
        raise ValueError("its data is in another file")
    return {proto.name: onnx.numpy_helper.to_array(proto)}


def _read_json(path: Path) -> dict[str, Any]:
    loaded = json.loads(path.read_bytes())
    return loaded if isinstance(loaded, dict) else {"": loaded}


_READERS: dict[str, Callable[[Path], dict[str, Any]]] = {
    ".npz": _read_numpy,
    ".npy": _read_numpy,
    ".safetensors": _read_safetensors,
    ".pb": _read_tensor_proto,
    ".json": _read_json,
}


def writer_for(path: Path) -> Callable[[Mapping[str, Any]], None]:
    """Checks the file's kind now, and writes when it is called."""
    if (encode := _WRITERS.get(path.suffix.lower())) is None:
        raise InputError(f"cannot write outputs to {path}: its name must end in {', '.join(_WRITERS)}")

    def write(tensors: Mapping[str, Any]) -> None:
        with replacing(path) as file:
            encode(file, tensors)

    return write


def _arrays(tensors: Mapping[str, Any]) -> dict[str, Any]:
    for name, item in tensors.items():
        if not isinstance(item, np.ndarray):
            raise InputError(f"{name!r} is not a tensor, so only a .json file can hold it")
    return {name: array.astype(str) if array.dtype == object else array for name, array in tensors.items()}


def _write_npz(file: BinaryIO, tensors: Mapping[str, Any]) -> None:
    """`np.savez` takes names as keywords, and would mistake a tensor called "file" for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in _arrays(tensors).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _write_safetensors(file: BinaryIO, tensors: Mapping[str, Any]) -> None:
    import safetensors.numpy

    try:
        file.write(safetensors.numpy.save(_arrays(tensors)))
    except safetensors.SafetensorError as error:
        raise InputError(f"a .safetensors file cannot hold these outputs: {error}") from error


_WRITERS: dict[str, Callable[[BinaryIO, Mapping[str, Any]], object]] = {
    ".npz": _write_npz,
    ".safetensors": _write_safetensors,
    ".json": lambda file, tensors: file.write(to_json(tensors).encode()),
}
