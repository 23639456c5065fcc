"""A whole backend. The core turns Conv, pooling, Softmax, normalisation and attention into these six kernels."""

import math
from typing import Any

import numpy as np

from opdock.plugin import POINTWISE, Array, Backend, Expression, HostKernel, Kernel, Node, Term, hookimpl, index_error

OPDOCK_CONTRACT = 1

DTYPES = (np.float32, np.int32, np.int64, np.bool_)
SPELLINGS: dict[str, Any] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Max": np.maximum,
    "Min": np.minimum,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Erf": np.frompyfunc(math.erf, 1, 1),
    "Equal": np.equal,
    "Less": np.less,
    "BitwiseXor": np.bitwise_xor,
    "Where": np.where,
    "Cast": np.asarray,
}


def pointwise_refusal(node: Node) -> str | None:
    if node.op not in SPELLINGS:
        return f"it cannot spell {node.op}"
    if node.output.dtype.kind == "i" and (node.op == "Div" or node.inputs[0].dtype.kind == "f"):
        return "it does not round to integers"
    return None


def pointwise(*operands: Array, out: Array, expression: Expression) -> None:
    def spell(term: Term, arguments: list[Array], _: object) -> Array:
        return np.asarray(SPELLINGS[term.op](*arguments) if arguments else term.literal, term.dtype)

    out[...] = expression.spell(operands, spell)


def matmul(a: Array, b: Array, *, out: Array) -> None:
    np.matmul(a, b, out=out)


def reduce_sum(x: Array, *, out: Array, axes: tuple[int, ...]) -> None:
    np.sum(x, axes, out=out, keepdims=True)


def reduce_max(x: Array, *, out: Array, axes: tuple[int, ...]) -> None:
    np.max(x, axes, out=out, keepdims=True)


def concat(*parts: Array, out: Array, axis: int) -> None:
    np.concatenate(parts, axis, out=out)


def gather(x: Array, indices: Array, *, out: Array, axis: int) -> None:
    for index in (indices.min(), indices.max()):
        if not -x.shape[axis] <= index < x.shape[axis]:
            raise index_error(index, x.shape[axis])
    np.take(x, indices, axis, out=out)


KERNELS: list[Kernel] = [
    HostKernel(POINTWISE, pointwise, dtypes=DTYPES, refusal=pointwise_refusal),
    HostKernel("MatMul", matmul, dtypes=DTYPES),
    HostKernel("ReduceSum", reduce_sum, dtypes=DTYPES, strided=True),
    HostKernel("ReduceMax", reduce_max, dtypes=DTYPES, strided=True),
    HostKernel("Concat", concat, dtypes=DTYPES, strided=True),
    HostKernel("Gather", gather, dtypes=DTYPES),
]


@hookimpl
def opdock_backend() -> type[Backend]:
    return Backend


@hookimpl
def opdock_kernels(backend: str) -> list[Kernel]:
    return KERNELS if backend == "tiny" else []
