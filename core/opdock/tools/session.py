"""The commonly used part of ONNX Runtime's interface, so that `import opdock as ort` is the only change to a script."""

from __future__ import annotations

import enum
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from opdock.errors import InputError
from opdock.ir.spec import TensorSpec
from opdock.plugin.backend import Precision
from opdock.plugin.discovery import backends
from opdock.runtime.model import load

_CPU_PROVIDER = "CPUExecutionProvider"
_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """`intra_op_num_threads` sets the threads. The others cannot change a result, and have no effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    log_severity_level: int = 2
    log_verbosity_level: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Accepted and ignored: the entries concern ONNX Runtime's internals."""


@dataclass(slots=True)
class RunOptions:
    log_severity_level: int = 2
    log_verbosity_level: int = 0


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, spec: TensorSpec) -> NodeArg:
        if spec.dtype == object and spec.shape is None:
            return cls(spec.name, "unknown", [])  # a sequence, a map or an optional
        element = _ONNX_TYPE_NAMES.get(spec.dtype.name, spec.dtype.name.replace("_", ""))
        return cls(spec.name, f"tensor({element})", list(spec.shape or ()))


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]


def _provider_name(backend: object) -> str:
    return _CPU_PROVIDER if str(backend) == "cpu" else str(backend)


def get_available_providers() -> list[str]:
    """The usable backends. cpu comes first, and goes by ONNX Runtime's name for it."""
    return [_provider_name(info.name) for info in backends() if not info.problem]


class InferenceSession:
    """A provider is "CPUExecutionProvider" or a backend's name. ONNX Runtime's others are skipped, as it skips them."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        precision: Precision | None = None,
    ) -> None:
        self._options = sess_options or SessionOptions()
        chosen = []
        for provider in [providers] if isinstance(providers, str) else providers or ():
            name = provider if isinstance(provider, str) else provider[0]
            if name.endswith("ExecutionProvider") and name != _CPU_PROVIDER:
                warnings.warn(f"opdock has no {name}, and runs without it", stacklevel=2)
            else:
                chosen.append("cpu" if name == _CPU_PROVIDER else name)
        self.model = load(path_or_bytes, chosen or None, precision, self._options.intra_op_num_threads or None)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        results = self.model.run(input_feed)
        try:
            return [results[name] for name in output_names or results]
        except KeyError as error:
            raise InputError(f"the model has no output {error}; its outputs are {', '.join(results)}") from None

    def get_inputs(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self.model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self.model.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(NodeArg.of, self.model.source.overridable))

    def get_providers(self) -> list[str]:
        return [_provider_name(target.backend) for target in self.model.targets]

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(dict(self.model.source.metadata))
