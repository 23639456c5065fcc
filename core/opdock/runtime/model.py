"""Whole models."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opdock.errors import InputError
from opdock.ir.source import SourceGraph
from opdock.plugin.backend import Precision
from opdock.runtime import archive
from opdock.runtime.explanation import Explanation
from opdock.runtime.feeds import converted
from opdock.runtime.named import Named
from opdock.runtime.runner import Runner
from opdock.runtime.target import Target, choose_targets

if TYPE_CHECKING:
    import onnx


class Model:
    """A loaded model. Many threads may run it at once."""

    def __init__(self, source: SourceGraph, targets: Sequence[Target]) -> None:
        self.source, self.targets = source, targets
        self.inputs, self.outputs = Named(source.inputs), Named(source.outputs)
        self.runner = Runner(source, targets)
        self.runner.prepare()
        self._runners = {frozenset(spec.name for spec in source.inputs): self.runner}

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the graph's order. They belong to the caller."""
        runner, inputs = self.prepare(feeds)
        results = runner.run(inputs)
        return {spec.name: result for spec, result in zip(self.outputs, results, strict=True)}

    def prepare(self, feeds: Mapping[str, Any]) -> tuple[Runner, list[Any]]:
        """The runner for these feeds, and the feeds checked and in its order."""
        runner = self._runner_for(feeds)
        return runner, [converted(spec, feeds[spec.name]) for spec in runner.source.inputs]

    def _runner_for(self, feeds: Mapping[str, Any]) -> Runner:
        """Feeding an initializer makes it an input, which takes a plan of its own."""
        names = frozenset(feeds)
        if names not in self._runners:
            expected = [spec.name for spec in self.inputs]
            fed = tuple(spec for spec in self.source.overridable if spec.name in names)
            if unknown := names - {*expected, *(spec.name for spec in fed)}:
                raise InputError(f"the model has no input {min(unknown)!r}; its inputs are {', '.join(expected)}")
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
) -> Model:
    """Loads a path, bytes, an `onnx.ModelProto` or `"hf://owner/repo/file.onnx"`.

    The precision is "exact" by default. An `.opdock` file brings its own default backends and precision.
    """
    if archive.is_archive(source):
        return Model(*archive.load(source, backend, precision, threads, overrides))
    from opdock.onnx.importer import import_model

    targets = choose_targets(backend, "exact" if precision is None else precision, threads, overrides)
    return Model(import_model(source), targets)
