"""A model's inputs from what the command line gives: files, or shapes for seeded random values."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opdock.errors import InputError
from opdock.ir.dtypes import BOOL, FLOATS, INT8, UINT8, Array, extremes
from opdock.ir.operator import MAX_RANK
from opdock.ir.spec import TensorSpec
from opdock.runtime.model import Model
from opdock.runtime.text import format_bytes
from opdock.tools.tensor_files import read_tensors

MAX_RANDOM_BYTES = 1 << 32


def gather_feeds(
    model: Model, files: Sequence[str] = (), shapes: Sequence[str] = (), seed: int = 0
) -> tuple[dict[str, Any], list[TensorSpec]]:
    """The feeds, and the specs of the random ones. Beside files, only an input that `shapes` names is random."""
    feeds = _read_files(model.inputs, files)
    stated = _parse_shapes(model.inputs, shapes)
    if both := feeds.keys() & stated.keys():
        raise InputError(f"the input {min(both)!r} is given both by a file and by --shape")
    sizes = _named_sizes(model.inputs, {name: getattr(item, "shape", ()) for name, item in feeds.items()} | stated)
    random = [_resolved(spec, stated, sizes) for spec in model.inputs if spec.name in stated or not files]
    rng = np.random.default_rng(seed)
    return feeds | {spec.name: _random(spec, rng) for spec in random}, random


def _read_files(specs: Sequence[TensorSpec], files: Sequence[str]) -> dict[str, Any]:
    """A tensor without a name takes that of its file if the model has it, else that of the first input left."""
    by_name = {spec.name: spec for spec in specs}
    feeds: dict[str, Any] = {}
    unnamed = []
    for argument in files:
        name, _, file = ("", "", argument) if Path(argument).exists() else argument.partition("=")
        path = Path(file or name)
        tensors = read_tensors(path)
        if name and file:
            if len(tensors) != 1 and name not in tensors:
                raise InputError(f"{path} holds {len(tensors)} tensors, and none is named {name!r}")
            tensors = {name: tensors.get(name, next(iter(tensors.values())))}
        elif list(tensors) in ([""], ["arr_0"]) and "arr_0" not in by_name:
            (only,) = tensors.values()
            tensors = {path.stem: only} if path.stem in by_name else {}
            unnamed += [] if tensors else [(path, only)]
        if twice := feeds.keys() & tensors.keys():
            raise InputError(f"the input {min(twice)!r} is given twice")
        feeds |= tensors
    for path, item in unnamed:
        if (left := next((name for name in by_name if name not in feeds), None)) is None:
            raise InputError(f"the model has no input left for {path}; its inputs are {', '.join(by_name)}")
        feeds[left] = item
    return {name: _typed(by_name[name], item) if name in by_name else item for name, item in feeds.items()}


def _typed(spec: TensorSpec, item: Any) -> Any:
    """Restores what a file could not state. The model checks all else."""
    if isinstance(item, np.ndarray):
        is_raw = item.dtype.type is np.void and item.itemsize == spec.dtype.itemsize  # how .npy stores bfloat16
        return item.view(spec.dtype) if is_raw and spec.dtype != object else item
    if spec.dtype not in FLOATS:
        return item
    try:
        cells = np.array(item, object)
        return np.array([float(cell) for cell in cells.flat]).reshape(cells.shape).tolist()  # "NaN" is a number too
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the input {spec.name!r} must be a rectangular array of numbers: {error}") from error


def _parse_shapes(specs: Sequence[TensorSpec], shapes: Sequence[str]) -> dict[str, tuple[int, ...]]:
    inputs = [spec.name for spec in specs]
    dimensions = dict.fromkeys(size for spec in specs for size in spec.shape or () if isinstance(size, str))
    stated = {}
    for argument in shapes:
        name, _, sizes = argument.rpartition("=")
        parts = re.split(r"\s*[x,]\s*", sizes.strip("[]() ,").lower())
        if len(parts) > MAX_RANK or not all(re.fullmatch("[0-9]{1,18}", part) for part in parts):
            raise InputError(f"--shape takes NAME=SIZES, such as x=1x3x224x224 or batch=8, not {argument!r}")
        name = name or next(iter(inputs), "")
        if name not in inputs and (name not in dimensions or len(parts) > 1):
            known = f", and its named dimensions are {', '.join(dimensions)}" if dimensions else ""
            raise InputError(f"--shape {argument} names no input; the model's inputs are {', '.join(inputs)}{known}")
        stated[name] = tuple(map(int, parts))
    return stated


def _named_sizes(specs: Sequence[TensorSpec], known: Mapping[str, tuple[int, ...]]) -> dict[object, int]:
    """The size of each named dimension, from the shapes of inputs that have it or from its own entry."""
    sizes: dict[object, int] = {}
    for spec in specs:
        sizes |= {size: real for size, real in zip(spec.shape or (), known.get(spec.name, ()), strict=False) if size}
    return sizes | {name: shape[0] for name, shape in known.items() if len(shape) == 1}


def _resolved(spec: TensorSpec, stated: Mapping[str, tuple[int, ...]], sizes: Mapping[object, int]) -> TensorSpec:
    if spec.dtype == object:
        raise InputError(f"the input {spec.name!r} is not a numeric tensor, so it cannot be random: give it in a file")
    if spec.name in stated:
        return TensorSpec(spec.dtype, stated[spec.name], spec.name)
    if spec.shape is None:
        raise InputError(f"the model states no shape for the input {spec.name!r}: give --shape {spec.name}=SIZES")
    return TensorSpec(
        spec.dtype, [size if isinstance(size, int) else sizes.get(size, 1) for size in spec.shape], spec.name
    )


def _random(spec: TensorSpec, rng: np.random.Generator) -> Array:
    """Wide integers are usually indices, and 0 and 1 are the ones that every table has. A mask hides nothing."""
    if (nbytes := math.prod(filter(None, spec.shape)) * spec.dtype.itemsize) > MAX_RANDOM_BYTES:
        raise InputError(
            f"a random {spec} would take {format_bytes(nbytes)}, over the limit of {MAX_RANDOM_BYTES >> 30} GiB"
        )
    if spec.dtype.kind not in "iub":
        return np.asarray(rng.standard_normal(spec.shape, np.float32), spec.dtype)
    if "mask" in spec.name.lower():
        return np.ones(spec.shape, spec.dtype)
    low, high = extremes(spec.dtype) if spec.dtype in (INT8, UINT8, BOOL) else (0, 1)
    return np.asarray(rng.integers(low, high, spec.shape, spec.dtype, endpoint=True))
