"""A sequence of operators, joined into one graph so that the passes can fuse across them."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from opdock.errors import InputError, UnsupportedError
from opdock.ir.graph import Value, constant
from opdock.ir.source import SourceGraph, SourceNode
from opdock.runtime.call import Call, Computation, Invocation
from opdock.runtime.containers import Pack
from opdock.runtime.eager import Number
from opdock.runtime.executor import Executor
from opdock.runtime.layout import Layout, dense_layout
from opdock.runtime.overlap import is_same_view, position, share_elements, spans_meet
from opdock.runtime.runner import Runner
from opdock.runtime.storage import CAPTURED, UNWRITTEN, Storage
from opdock.runtime.target import choose_targets
from opdock.runtime.tensor import Tensor

if TYPE_CHECKING:
    from opdock.runtime.stream import Stream


@dataclass
class _Write:
    """It does not keep its storage alive, so a result that the user has let go of is never written to memory."""

    storage: weakref.ref[Storage]
    layout: Layout
    offset: int
    value: str
    name: str

    def tensor(self) -> Tensor | None:
        if (storage := self.storage()) is None:
            return None
        layout = self.layout
        span = storage.buffer.part((self.offset - layout.start) * layout.dtype.itemsize, layout.span_bytes)
        return Tensor(storage, layout, span, self.offset).described(self.name, None)


class Capture:
    """After its `with` block, `executor` is the fused plan and `pack` has the tensors that it was captured on.

    Its outputs are the tensors given as `out`, and the results that something still refers to at the end of the block.
    """

    executor: Executor
    pack: Pack

    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._nodes: list[SourceNode] = []
        self._constants: dict[str, Value] = {}
        self._inputs: dict[str, Tensor] = {}
        self._writes: list[_Write] = []
        self._created: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._given: list[Storage] = []

    def replay(self, stream: Stream | None = None, workspace: Any = None) -> None:
        """Runs the plan on the present contents of the tensors that it was captured on."""
        if not hasattr(self, "executor"):
            raise InputError("the capture is unfinished: replay it after a with block that raised no error")
        self.executor.run(self.pack, stream, workspace)

    def record(self, invocation: Invocation) -> None:
        source, prefix = invocation.call.source, f"{len(self._calls)}/"
        if source is None:
            raise InputError("a trimmed executor cannot be captured")
        replaced = [write for tensor in invocation.outputs for write in self._overwritten_by(tensor)]
        names = {spec.name: self._read(tensor) for spec, tensor in zip(source.inputs, invocation.inputs, strict=True)}

        def renamed(locals_: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(name and names.get(name, prefix + name) for name in locals_)

        self._calls.append(invocation.call)
        self._constants |= {prefix + name: value for name, value in source.constants.items()}
        self._nodes += [replace(n, inputs=renamed(n.inputs), outputs=renamed(n.outputs)) for n in source.nodes]
        self._writes = [write for write in self._writes if write.storage() and write not in replaced]
        for value, tensor in zip(renamed(tuple(spec.name for spec in source.outputs)), invocation.outputs, strict=True):
            storage = tensor.storage
            self._writes.append(_Write(weakref.ref(storage), tensor.layout, tensor.offset, value, tensor.name))
            CAPTURED[storage] = True
            if invocation.creates:
                self._created.add(storage)
                storage.mark_unwritten(UNWRITTEN)
            elif storage not in self._created:
                self._given.append(storage)

    def _written(self) -> list[tuple[_Write, Tensor]]:
        return [(write, tensor) for write in self._writes if (tensor := write.tensor()) is not None]

    def _sharing(self, tensor: Tensor) -> list[tuple[_Write, Tensor]]:
        return [
            (write, old) for write, old in self._written() if spans_meet(tensor, old) and share_elements(tensor, old)
        ]

    def _overwritten_by(self, tensor: Tensor) -> list[_Write]:
        sharing = self._sharing(tensor)
        if not all(is_same_view(tensor, old) for _, old in sharing):
            raise UnsupportedError(f"{tensor} partly overwrites a result of this capture: end the capture before it")
        return [write for write, _ in sharing]

    def _read(self, tensor: Tensor) -> str:
        """The value of what a launch would see of this tensor."""
        name, layout = f"value{len(self._nodes)}.{len(self._constants)}", tensor.layout
        if isinstance(tensor, Number):
            self._constants[name] = constant(tensor.numpy())
            return name
        flat = dense_layout(layout.place, layout.dtype, layout.flat.shape)
        seen = Tensor(tensor.storage, flat, tensor.buffer, tensor.offset - layout.start)
        if not (sharing := self._sharing(tensor)):
            return self._input(seen.described(tensor.name, None))
        write, old = sharing[0]
        start, misfit = divmod(position(seen)[1] - position(old)[1], layout.dtype.itemsize)
        if misfit or old.dtype != seen.dtype or not old.is_contiguous or not 0 <= start <= old.size - seen.size:
            raise UnsupportedError(f"{tensor} is not within one contiguous result of this capture: end it first")
        self._nodes += [
            SourceNode("Reshape", (write.value,), (f"{name}/flat",), {"shape": (-1,)}),
            SourceNode(
                "Slice", (f"{name}/flat",), (f"{name}/part",), {"starts": (start,), "ends": (start + seen.size,)}
            ),
            SourceNode("Reshape", (f"{name}/part",), (name,), {"shape": seen.shape}),
        ]
        return name

    def _input(self, tensor: Tensor) -> str:
        for name, known in self._inputs.items():
            if tensor.layout is known.layout and is_same_view(tensor, known):
                return name
        name = _slot(tensor.name, "input", len(self._inputs), self._inputs)
        self._inputs[name] = tensor
        CAPTURED.setdefault(tensor.storage, False)
        return name

    def close(self) -> None:
        for storage in (*(tensor.storage for tensor in self._inputs.values()), *self._given, *self._created):
            CAPTURED.pop(storage, None)

    def finish(self) -> None:
        outputs: dict[str, Tensor] = {}
        for write, tensor in self._written():
            name = _slot(write.name, "output", len(outputs), self._inputs | outputs)
            self._nodes.append(SourceNode("Identity", (write.value,), (name,)))
            outputs[name] = tensor
        if not outputs:
            raise InputError("the capture has no output: keep a result in a variable, or give an operator out=")
        specs = (tuple(replace(t.spec, name=name) for name, t in named.items()) for named in (self._inputs, outputs))
        source = SourceGraph(next(specs), next(specs), tuple(self._nodes), self._constants)
        widest = max(self._calls, key=lambda call: len(call.targets))
        options = [call.targets[0].options for call in self._calls]
        targets = choose_targets(
            widest.place.backends,
            "fast" if all(option.precision == "fast" for option in options) else "exact",
            min((option.threads for option in options if option.threads), default=None),
            sorted({name for call in self._calls for name in call.targets[0].overrides}),
        )
        computation = Computation("capture", Runner(source, targets), widest.place)
        executor, self.pack = Executor(computation, [*self._inputs, *outputs]), Pack(self._inputs, outputs)
        self.pack.bound = executor.bind(self.pack)
        self.executor, self._calls, self._given = executor, [], []


def _slot(name: str, kind: str, index: int, taken: dict[str, Tensor]) -> str:
    """A tensor's own name, unless that could clash with another."""
    free = name.isidentifier() and name not in taken and not name.removeprefix("input").removeprefix("output").isdigit()
    return name if free else f"{kind}{index}"
