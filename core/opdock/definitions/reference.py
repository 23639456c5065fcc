"""The hand-over of rare operators, such as those on strings and of `ai.onnx.ml`, to ONNX's reference implementation."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from opdock.errors import ModelError, UnsupportedError
from opdock.ir.graph import Value
from opdock.ir.operator import RunsOnHost, define

REFERENCE = "onnx.reference"


@define(REFERENCE, "inputs* -> outputs*")
def reference(*inputs: Value | None, op: str, model: bytes) -> tuple[Value, ...]:
    """`model` has one node, of the operator `op`. Its inputs and outputs are named by position."""
    raise RunsOnHost


@lru_cache(maxsize=64)
def open_evaluator(model: bytes) -> tuple[Any, list[Any]]:
    """With the element type of each output, where that is known."""
    import onnx.reference

    proto = onnx.ModelProto.FromString(model)
    codes = [info.type.tensor_type.elem_type for info in proto.graph.output]
    with _failures(proto.graph.name):
        dtypes = [onnx.helper.tensor_dtype_to_np_dtype(code) if code else None for code in codes]
        return onnx.reference.ReferenceEvaluator(proto), dtypes


@contextmanager
def _failures(op: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, NotImplementedError) as error:
        raise UnsupportedError(f"neither opdock nor {REFERENCE} runs {op}: {str(error).partition(', ')[0]}") from error
    except Exception as error:
        raise ModelError(f"{REFERENCE} failed on {op}: {error}") from error


@reference.runs_on_host
def _(*inputs: Any, op: str, model: bytes, output_count: int) -> tuple[Any, ...]:
    evaluator, dtypes = open_evaluator(model)
    with _failures(op):
        results = evaluator.run(None, {f"input{position}": item for position, item in enumerate(inputs)})
    named = dict(zip(evaluator.output_names, map(_typed, results, dtypes), strict=False))
    return tuple(named.get(f"output{position}") for position in range(output_count))


def _typed(result: Any, dtype: Any) -> Any:
    """The reference lets NumPy widen some results, and gives strings in several forms."""
    if not isinstance(result, np.ndarray | np.generic):
        return result
    return np.asarray(result, object if result.dtype.kind in "US" else dtype)
