"""Adds the operator Snake in the domain com.example, and offers the cpu backend another Softmax.

Snake works as soon as the package is installed. The Softmax runs only with `overrides="extras"`.
"""

import numpy as np

from opdock.definitions.checks import common_dtype, require
from opdock.definitions.primitives import sin
from opdock.plugin import Array, HostKernel, Kernel, Value, define, dtypes, emit, hookimpl

OPDOCK_CONTRACT = 1


@hookimpl
def opdock_operators() -> None:
    @define("com.example.Snake", "X -> Y")
    def snake(x: Value, *, alpha: float = 1.0) -> Value:
        """The activation of neural vocoders: `x + sin(alpha * x)**2 / alpha`."""
        require(alpha > 0, f"alpha must be positive, not {alpha}")
        return emit([x], common_dtype(x, among=dtypes.FLOATS), x.shape, alpha=alpha)

    @snake.decomposes  # every backend that spells the primitives can now run it, fused with its neighbours
    def _(x: Value, *, alpha: float) -> Value:
        wave = sin(x * alpha)
        return x + wave * wave / alpha


def softmax_in_float64(x: Array, *, out: Array) -> None:
    """Backends see Softmax along the last axis only."""
    powers = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True))
    out[...] = powers / powers.sum(-1, keepdims=True)


@hookimpl
def opdock_kernels(backend: str) -> list[Kernel]:
    return [HostKernel("Softmax", softmax_in_float64, dtypes=[np.float32], strided=True)] if backend == "cpu" else []
