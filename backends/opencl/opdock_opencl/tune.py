"""Times tile and work-group sizes on a device, and keeps the best for every later process.

Run it as `python -m opdock_opencl.tune [DEVICE]`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import typer
from rich.progress import track

from opdock.definitions.convolution import conv
from opdock.definitions.normalization import normalize, softmax
from opdock.definitions.primitives import maximum
from opdock.ir.operator import Builder
from opdock.plugin import BackendError, Error, Graph, KernelTable, Options, Sizes, Value, as_bytes, constant, dtypes
from opdock.plugin.code_cache import write_whole
from opdock_opencl.backend import OpenClBackend
from opdock_opencl.kernels import COPY, KERNELS
from opdock_opencl.program import OpenClProgram
from opdock_opencl.tiling import Tile, Tiling

ROUNDS = 7
LEAST_GAIN = 1.03  # anything less may be noise


@dataclass(frozen=True)
class Layer:
    shape: tuple[int, ...]
    apply: Callable[[Value], Value]


def _noise(*shape: int) -> dtypes.Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


_PRODUCTS = (
    Layer((128, 384), lambda x: x @ constant(_noise(384, 1536))),
    Layer((768, 1024), lambda x: x @ constant(_noise(1024, 768))),
    Layer((1, 128, 28, 28), lambda x: conv(x, constant(_noise(128, 128, 3, 3)), pads=[1] * 4)),
)
_OTHERS = (
    Layer((1 << 21,), lambda x: maximum(x * x + x, 0)),
    Layer((1024, 768), lambda x: normalize(x, epsilon=1e-5, centered=True)),
    Layer((4096, 128), softmax),
)


class _Trial:
    """Some layers, compiled with one tiling."""

    def __init__(self, backend: OpenClBackend, tiling: Tiling, layers: Sequence[Layer]) -> None:
        self.tiling, inputs = tiling, [Value(dtypes.FLOAT32, layer.shape) for layer in layers]
        with Builder().building():
            outputs = [layer.apply(x) for layer, x in zip(layers, inputs, strict=True)]
        options = Options(KernelTable(KERNELS))
        steps = backend.schedule(Graph(tuple(inputs), tuple(outputs)), options, COPY)
        self.launch = OpenClProgram(backend.device, tiling, steps, options).bind(Sizes({}))
        self.buffers = [backend.device.upload(_noise(*layer.shape)) for layer in layers]
        self.outputs = [backend.device.allocate(int(y.size) * 4) for y in outputs]
        self.workspace = backend.allocate(self.launch.workspace_size)

    def seconds(self) -> list[float]:
        return [step.seconds for step in self.launch.trace([*self.buffers, *self.outputs], self.workspace)]

    def results(self) -> dtypes.Array:
        self.seconds()
        arrays = [np.empty(buffer.nbytes // 4, np.float32) for buffer in self.outputs]
        for buffer, array in zip(self.outputs, arrays, strict=True):
            buffer.read(as_bytes(array))
        return np.concatenate([array / np.linalg.norm(array) for array in arrays])


def _gain(rival: _Trial, holder: _Trial) -> float:
    """The geometric mean of the steps' speed-ups, each by its best time in alternating rounds."""
    times = np.min([(holder.seconds(), rival.seconds()) for _ in range(ROUNDS)], axis=0) + 1e-7
    return float(np.exp(np.log(times[0] / times[1]).mean()))


def fastest(backend: OpenClBackend, start: Tiling, candidates: Iterable[Tiling], layers: Sequence[Layer]) -> Tiling:
    """A candidate must run, give the results that `start` gives, and be clearly faster than the best so far."""
    best = _Trial(backend, start, layers)
    expected = best.results()
    valid = [tiling for tiling in candidates if tiling != start and tiling.is_valid(backend.device.largest_group)]
    for tiling in track(valid, "Timing", transient=True):
        try:
            trial = _Trial(backend, tiling, layers)
            agrees = np.linalg.norm(trial.results() - expected) < 1e-4
        except BackendError:  # it needs more registers or local memory than the device has
            continue
        if agrees and _gain(trial, best) > LEAST_GAIN:
            best = trial
    return best.tiling


def tiles_like(default: Tile) -> list[Tile]:
    if default.group == 1:
        return [
            Tile(rows, vectors) for rows, vectors in ((4, 2), (6, 2), (8, 2), (12, 2), (4, 3), (8, 3), (4, 4), (6, 4))
        ]
    each = itertools.product(((2, 1), (4, 1), (8, 1), (4, 2), (8, 2)), ((8, 8), (8, 16), (16, 16)), (0, 8, 16))
    return [Tile(*registers, *group, depth) for registers, group, depth in each]


def tune(backend: OpenClBackend) -> Tiling:
    """Applies to what is compiled from now on, in this process and in later ones."""
    device, best = backend.device, backend.device.default_tiling()
    best = fastest(backend, best, [replace(best, tile=tile) for tile in tiles_like(best.tile)], _PRODUCTS)
    sizes = itertools.product([1], (32, 128, 512)) if best.group == 1 else itertools.product((32, 64, 128, 256), (1, 2))
    best = fastest(backend, best, [replace(best, group=group, span=span) for group, span in sizes], _OTHERS)
    try:
        write_whole(device.tiling_file, best.as_json())
    except OSError as error:
        raise BackendError(f"the tiling cannot be kept ({error}). Set OPDOCK_CACHE to a writable folder") from error
    device.tiling = best
    return best


def main(device: Annotated[str | None, typer.Argument(help="The number after 'opencl:'.")] = None) -> None:
    """Times tile and work-group sizes on an OpenCL device, and keeps the best."""
    try:
        backend = OpenClBackend("opencl", device)
        print(f"{backend.device.description}: {tune(backend)}\nKept in {backend.device.tiling_file}")
    except Error as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    typer.run(main)
