"""Whole models."""

from __future__ import annotations

import operator
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opdock.errors import InputError
from opdock.ir.dtypes import DType
from opdock.ir.source import SourceGraph
from opdock.plugin.backend import Precision
from opdock.plugin.buffer import Buffer, HostBuffer
from opdock.runtime import archive
from opdock.runtime.bound_model import BoundModel, Given
from opdock.runtime.explanation import Explanation
from opdock.runtime.feeds import converted
from opdock.runtime.named import Named
from opdock.runtime.pipeline import DirectLaunch
from opdock.runtime.runner import MAX_BINDINGS, Runner
from opdock.runtime.target import Target, choose_targets

if TYPE_CHECKING:
    import onnx

_DENSE = 0x101  # NumPy's flags for C-contiguous and aligned


class _KnownRun(NamedTuple):
    launch: DirectLaunch
    outputs: list[tuple[str, tuple[int, ...], DType]]


class Model:
    """A loaded model. Many threads may run it at once."""

    def __init__(self, source: SourceGraph, targets: Sequence[Target]) -> None:
        self.source, self.targets = source, targets
        self.inputs, self.outputs = Named(source.inputs), Named(source.outputs)
        self.runner = Runner(source, targets)
        self.runner.prepare()
        self._names, self._output_names = self.inputs.names, self.outputs.names
        self._launches: dict[Hashable, _KnownRun] = {}
        self._runners = {frozenset(spec.name for spec in source.inputs): self.runner}

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the graph's order. They belong to the caller."""
        # Arrays that are just like those of an earlier run need no checks, and go straight to that run's launch.
        if type(feeds) is not dict:
            return self._run_checked(feeds, None)
        key: list[Hashable] = [len(feeds)]
        buffers: list[Buffer] = []
        for name in self._names:
            array = feeds.get(name)
            if type(array) is not np.ndarray or array.flags.num & _DENSE != _DENSE:
                return self._run_checked(feeds, None)
            key += array.shape, array.dtype
            buffers.append(HostBuffer(array))
        if (known := self._launches.get(tuple(key))) is None:
            return self._run_checked(feeds, tuple(key))
        if self.source.files:
            self.source.check_files()
        results = {}
        for name, shape, dtype in known.outputs:
            results[name] = array = np.empty(shape, dtype)
            buffers.append(HostBuffer(array))
        known.launch.run(buffers)
        return results

    def _run_checked(self, feeds: Mapping[str, Any], key: Hashable) -> dict[str, Any]:
        runner, inputs = self.prepare(feeds)
        results = dict(zip(self._output_names, runner.run(inputs), strict=True))
        if key is not None and all(map(operator.is_, inputs, map(feeds.get, self._names))) and runner is self.runner:
            plan, bound = runner.bind(inputs)
            direct = bound.direct
            if plan.is_whole and len(plan.fed) == len(inputs) and direct is not None and direct.backend.host_memory:
                if len(self._launches) >= MAX_BINDINGS:
                    self._launches = {}
                outputs = [
                    (n, spec.shape, spec.dtype) for n, spec in zip(self._output_names, bound.outputs, strict=True)
                ]
                self._launches[key] = _KnownRun(direct, outputs)
        return results

    def bind(self, inputs: Given = None, outputs: Given = None) -> BoundModel:
        """Ties inputs and outputs to tensors or arrays, in order or by name or position, and allocates the rest."""
        fed = [spec.name for spec in self.source.overridable if isinstance(inputs, Mapping) and spec.name in inputs]
        return BoundModel(self._runner_for([*self._names, *fed]), inputs, outputs)

    def prepare(self, feeds: Mapping[str, Any]) -> tuple[Runner, list[Any]]:
        """The runner for these feeds, and the feeds checked and in its order."""
        if not isinstance(feeds, Mapping):
            raise InputError(
                f"feeds map the inputs' names ({', '.join(self._names)}) to arrays; got {type(feeds).__name__}"
            )
        runner = self._runner_for(feeds)
        return runner, [converted(spec, feeds[spec.name]) for spec in runner.source.inputs]

    def _runner_for(self, feeds: Iterable[str]) -> Runner:
        """Feeding an initializer makes it an input, which takes a plan of its own."""
        names = frozenset(feeds)
        if names not in self._runners:
            expected = [spec.name for spec in self.inputs]
            fed = tuple(spec for spec in self.source.overridable if spec.name in names)
            if unknown := names - {*expected, *(spec.name for spec in fed)}:
                raise InputError(
                    f"the model has no input {min(unknown, key=str)!r}; its inputs are {', '.join(expected)}"
                )
            if missing := [spec for spec in self.inputs if spec.name not in names]:
                raise InputError(f"the input {missing[0].name!r} ({missing[0]}) is missing")
            constants = {name: value for name, value in self.source.constants.items() if name not in names}
            self._runners[names] = Runner(
                replace(self.source, inputs=self.inputs + fed, constants=constants), self.targets
            )
        return self._runners[names]

    def explain(self, feeds: Mapping[str, Any] | None = None) -> str:
        """Each step's backend, kernel and source nodes, and the reasons for refusals. With feeds, also the bytes."""
        return (Explanation.of(self.runner) if feeds is None else Explanation.of(*self.prepare(feeds))).render()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an `.opdock` file, atomically. `opdock.load` reads it back."""
        archive.save(self.source, self.targets, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return load, archive.load_arguments(self.source, self.targets)


def load(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto,
    backend: str | Sequence[str] | None = None,
    precision: Precision | None = None,
    threads: int | None = None,
    overrides: str | Sequence[str] | None = None,
    *,
    onnx_reference: bool | None = None,
) -> Model:
    """Loads a path, bytes, an `onnx.ModelProto` or `"hf://owner/repo/file.onnx"`.

    The precision is "exact" by default. An `.opdock` file brings its own default backends and precision.
    `onnx_reference=False` refuses the rare operators that would otherwise run on `onnx.reference`.
    """
    if archive.is_archive(source):
        return Model(*archive.load(source, backend, precision, threads, overrides))
    from opdock.onnx.importer import import_model

    targets = choose_targets(backend, "exact" if precision is None else precision, threads, overrides)
    return Model(import_model(source, onnx_reference=onnx_reference), targets)
