"""A model's inputs and outputs, bound to tensors so that a run copies nothing."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from opdock.errors import InputError, UnsupportedError
from opdock.ir.spec import TensorSpec
from opdock.runtime.call import Computation, DataDependentError, Invocation, Rerun, check_tensor
from opdock.runtime.creation import empty, wrap, zeros
from opdock.runtime.layout import find_place
from opdock.runtime.named import Named
from opdock.runtime.runner import Runner
from opdock.runtime.tensor import Tensor

if TYPE_CHECKING:
    from opdock.runtime.stream import Stream

Given: TypeAlias = Mapping[Any, Any] | Sequence[Any] | None


class BoundModel(Rerun):
    """`inputs` and `outputs` hold tensors, by name or position. Each run reads the first and overwrites the second."""

    def __init__(self, runner: Runner, inputs: Given, outputs: Given) -> None:
        self._source, backends = runner.source, [target.backend for target in runner.targets]
        given_inputs, given_outputs = _by_name(self._source.inputs, inputs), _by_name(self._source.outputs, outputs)
        for name, tensor in (*given_inputs.items(), *given_outputs.items()):
            if tensor.layout.place.memory not in (None, *backends):
                raise InputError(f"{name!r} is on {tensor.backend}, which the model was not loaded for")
        self.inputs = Named(_input(spec, given_inputs.get(spec.name), backends) for spec in self._source.inputs)
        computation = Computation("the model", runner, find_place(backends))
        try:
            call = computation.call([tensor.layout for tensor in self.inputs])
        except DataDependentError as error:
            raise UnsupportedError("a shape in this model depends on data, so it cannot be bound: use run") from error
        results = []
        for spec, layout in zip(self._source.outputs, call.layouts, strict=True):
            tensor = given_outputs[spec.name] if spec.name in given_outputs else empty(layout.flat, None, backends)
            check_tensor(f"the output {spec.name!r}", tensor, layout, None)
            results.append(_as(spec, tensor))
            if spec.name not in given_outputs:
                tensor.storage.mark_unwritten(f"the output {spec.name!r} has no contents until the model has run")
        self.outputs = Named(results)
        super().__init__(Invocation(call, self.inputs, self.outputs), call.workspace_size)

    def run(self, stream: Stream | None = None, workspace: Any = None) -> None:
        self._source.check_files()
        Rerun.run(self, stream, workspace)


def _by_name(specs: Sequence[TensorSpec], given: Given) -> dict[str, Tensor]:
    """An array is wrapped, so that runs see its later contents."""
    if isinstance(given, Tensor | np.ndarray):
        raise InputError("tensors to bind come in a list, or in a mapping from names or positions")
    pairs = given.items() if isinstance(given, Mapping) else enumerate(() if given is None else given)
    named = Named(specs)
    return {
        named[key].name: item if isinstance(item, Tensor) else wrap(item) for key, item in pairs if item is not None
    }


def _input(spec: TensorSpec, given: Tensor | None, backends: Any) -> Tensor:
    if spec.dtype == object:
        raise UnsupportedError(
            f"the input {spec.name!r} is not a numeric tensor, so the model cannot be bound: use run"
        )
    if given is None:
        if spec.size is None:
            raise InputError(f"the input {spec.name!r} ({spec}) has no fixed shape, so bind a tensor to it")
        return zeros(spec, None, backends)
    declared = given.shape if spec.shape is None else spec.shape
    fixed = [size if isinstance(size, int) else real for size, real in zip(declared, given.shape, strict=False)]
    if given.dtype != spec.dtype or len(declared) != given.ndim or tuple(fixed) != given.shape:
        raise InputError(f"the input {spec.name!r} must be {spec}, not {given.spec}")
    return _as(spec, given)


def _as(spec: TensorSpec, tensor: Tensor) -> Tensor:
    """Another handle, so that the caller's keeps its own name."""
    return copy.copy(tensor).described(spec.name, spec.quantization or tensor.quantization)
