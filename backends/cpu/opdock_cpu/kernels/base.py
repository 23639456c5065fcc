"""What every native kernel is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from opdock.definitions.pointwise import widen
from opdock.definitions.primitives import cast
from opdock.ir.operator import Operator, as_tuple, find_operator
from opdock.plugin import Dim, DType, Kernel, Node, Options, Shape, Step, Value, View, dims, dtypes, emit_several
from opdock_cpu.native.machine import default_threads, host
from opdock_cpu.native.threads import MAX_THREADS


class Work(NamedTuple):
    """One command, and the memory that it needs beyond its step's."""

    nest: int
    record: Any
    tasks: Dim
    scratch: Dim = 0  # bytes for each thread
    temporaries: tuple[View, ...] = ()
    first_weights: list[Any] | None = None  # the address at which each thread will start to read them
    rounds: Dim = 1


class NativeKernel(Kernel, ABC):
    dtypes: Collection[DType] = dtypes.FLOATS
    computes = True  # rather than only moving elements; the 16-bit floats are then widened around it

    def refusal(self, node: Node) -> str | None:
        for value in (*node.inputs, *node.outputs):
            if value.dtype not in self.dtypes:
                return f"its {self.name} kernel does not take {value.dtype}"
            if value.dtype == dtypes.FLOAT16 and not host().converts_float16:
                return "this processor cannot convert float16"
        return None

    def widen(self, node: Node) -> tuple[Value, ...] | None:
        if not self.computes or node.inputs[0].dtype not in dtypes.HALVES:
            return None
        results = as_tuple(find_operator(node.op)(*map(widen, node.inputs), **node.attributes))
        return tuple(cast(result, to=output.dtype) for result, output in zip(results, node.outputs, strict=True))

    def lower(self, node: Node, options: Options) -> Value | None:
        """The node as primitives, views, copies and nodes from `claim`, if it is not run as it stands."""
        return None

    def claim(self, inputs: Sequence[Value], *outputs: tuple[DType, Shape], **attributes: Any) -> tuple[Value, ...]:
        """A node that only this kernel understands. No model can spell one, so its shapes need no checking."""

        def build() -> tuple[Value, ...]:
            return emit_several(inputs, outputs, kernel=self, **attributes)

        return Operator(self.op, (), (), build, folds=False)()

    @abstractmethod
    def work(self, step: Step, threads: int) -> Iterator[Work]: ...


def thread_count(options: Options) -> int:
    return min(options.threads or default_threads(), MAX_THREADS)


def derive_pair(function: Callable[..., tuple[int, int]], *arguments: Dim) -> tuple[Dim, Dim]:
    """Two dimensions that are chosen together, once the sizes are known."""
    first, second = (dims.derive(half, *arguments, lowest=1) for half in _halves(function))
    return first, second


@cache
def _halves(function: Callable[..., tuple[int, int]]) -> tuple[Callable[..., int], ...]:
    remembered = lru_cache(256)(function)
    return (lambda *sizes: remembered(*sizes)[0]), (lambda *sizes: remembered(*sizes)[1])


def evenly(size: int, most: int, multiple: int = 1) -> int:
    """The length of the fewest equal parts of about `most` at most, rounded up to a multiple."""
    parts = -(-size // max(most, 1))
    return -(-size // (parts * multiple)) * multiple
