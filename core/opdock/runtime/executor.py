"""One operator in two phases: `plan` checks and compiles without seeing data, and `run` takes a pack of tensors."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from opdock.errors import InputError
from opdock.runtime.call import Call, Computation, Invocation, Rerun, check_tensor
from opdock.runtime.containers import Pack, TensorList
from opdock.runtime.explanation import Explanation
from opdock.runtime.layout import dense_layout
from opdock.runtime.named import Named
from opdock.runtime.tensor import Tensor

if TYPE_CHECKING:
    from opdock.runtime.stream import Stream


@dataclass(frozen=True)
class MemoryNeeds:
    """Bytes, by how long they are needed."""

    temporary: int  # during a run: the workspace
    persistent: int  # until the executor is released: the constants, as the backend prepared them
    preparation: int  # only to prepare them: the constants as they were given, which `Executor.trim` lets go of


class BoundExecutor(Rerun):
    """An executor with its tensors, checked once. It sees new contents of those, and no later change to the pack."""

    def __init__(self, executor: Executor, invocation: Invocation) -> None:
        super().__init__(invocation, executor.workspace_size)
        self.executor = executor
        if executor.one_shot:
            self._shortcut = None

    def _run_with_checks(self, stream: Stream | None, workspace: Any) -> None:
        self.executor.check_alive()
        super()._run_with_checks(stream, workspace)
        if self.executor.one_shot:
            self.executor.release()

    def forget(self) -> None:
        self._shortcut, self._storages = None, ()
        del self.invocation


class Executor:
    """A compiled operator or capture. It holds no tensors and no state, so many threads may run it at once.

    `slots` names the input slots and then the output slots. A pack may use their positions instead.
    """

    def __init__(self, computation: Computation, slots: Sequence[str], *, one_shot: bool = False) -> None:
        source, self._place = computation.runner.source, computation.place
        self._computation: Computation | None = computation
        layouts = [dense_layout(self._place, spec.dtype, spec.shape) for spec in source.inputs]
        self._call: Call | None = computation.call(layouts)
        self._bound: weakref.WeakSet[BoundExecutor] = weakref.WeakSet()
        self.op, self.slots, self.one_shot, self.backend = computation.label, tuple(slots), one_shot, self._place.name
        self.inputs = Named(source.inputs)
        results = zip(self._call.bound.outputs, source.outputs, strict=True)
        self.outputs = Named(replace(result, name=named.name) for result, named in results)
        self.workspace_size = self._call.workspace_size
        self._constants = frozenset(source.constants)
        self.memory = MemoryNeeds(
            self.workspace_size,
            sum(section.program.constant_bytes for section in self._call.bound.pipeline.sections),
            sum(value.spec.nbytes for value in source.constants.values()),
        )

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{s.name} {s}" for s in specs) for specs in (self.inputs, self.outputs))
        return f"<Executor {self.op}({inputs}) -> {outputs} on {self.backend}{', released' * self.released}>"

    @property
    def released(self) -> bool:
        return self._call is None

    def check_alive(self) -> Call:
        if (call := self._call) is None:
            why = ", as a one-shot executor is by its run" if self.one_shot else ""
            raise InputError(f"this {self.op} executor was released{why}: plan another")
        return call

    def explain(self) -> str:
        """Each step's backend and kernel, as for a model."""
        self.check_alive()
        if self._computation is None:
            raise InputError("a trimmed executor cannot be explained")
        return Explanation.of(self._computation.runner).render()

    def release(self) -> None:
        """Frees its program and prepared constants, once work that is already enqueued is done."""
        self._call = self._computation = None
        for bound in list(self._bound):
            bound.forget()
        self._bound.clear()

    def trim(self) -> None:
        """Lets go of `memory.preparation`. Captures, strided inputs and `explain` are refused after this."""
        self.check_alive().source = self._computation = None
        self.memory = replace(self.memory, preparation=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def run(self, pack: Pack, stream: Stream | None = None, workspace: Any = None) -> None:
        """Enqueues the work on `stream`, or without one runs it to its end. All checks come before any write.

        `workspace` is a tensor or host buffer of at least `workspace_size` bytes. The default is a pooled one.
        """
        bound = getattr(pack, "bound", None)
        if bound is None or bound.executor is not self:
            bound = self.bind(pack)
            if not any(isinstance(pack.get_const(slot), TensorList) for slot in pack):  # a list can change unseen
                pack.bound = bound
        bound.run(stream, workspace)

    def bind(self, pack: Pack) -> BoundExecutor:
        call, given = self.check_alive(), self._unpacked(pack)
        for spec in (*self.inputs, *self.outputs):
            if spec.name not in given:
                raise InputError(f"the pack lacks {self.op}'s {spec.name!r} ({spec})")
            check_tensor(f"{self.op}'s {spec.name!r}", given[spec.name][0], spec, self._place)
        if const := [spec.name for spec in self.outputs if not given[spec.name][1]]:
            raise InputError(f"{self.op}'s output {const[0]!r} is in a const slot: put it in a mutable one")
        inputs, outputs = ([given[spec.name][0] for spec in specs] for specs in (self.inputs, self.outputs))
        if not all(tensor.is_contiguous for tensor in inputs):
            if self._computation is None:
                raise InputError("a trimmed executor takes contiguous inputs only")
            call = self._computation.call([tensor.layout for tensor in inputs])
        self._bound.add(bound := BoundExecutor(self, Invocation(call, inputs, outputs)))
        return bound

    def _unpacked(self, pack: Pack) -> Mapping[str, tuple[Tensor, bool]]:
        """Each tensor by its name in the plan, and whether it is mutable."""
        if not isinstance(pack, Pack):
            raise InputError(f"an executor runs on an opdock.Pack, not on a {type(pack).__name__}")
        planned = [spec.name for spec in (*self.inputs, *self.outputs)]
        given: dict[str, tuple[Tensor, bool]] = {}
        for key in pack:
            slot, content = self.slots[key] if key in range(len(self.slots)) else key, pack.get_const(key)  # type: ignore[index]
            listed = isinstance(content, TensorList)
            named: Any = {f"{slot}[{n}]": item for n, item in enumerate(content or ())} if listed else {slot: content}
            for name, tensor in named.items():
                if name in self._constants:
                    raise InputError(f"{self.op}'s {name!r} was planned as a constant, so leave it out of the pack")
                if name not in planned:
                    hint = f" (put a TensorList in {name!r})" if f"{name}[0]" in planned else ""
                    raise InputError(f"the plan of {self.op} has no {name!r}{hint}; it has {', '.join(planned)}")
                if name in given:
                    raise InputError(f"the pack has {name!r} both by name and by position")
                given[name] = tensor, pack.get(key) is not None
        return given
