"""opdock behind ONNX's backend interface. Keywords of `prepare` are those of `opdock.load`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from opdock.errors import Error, InputError
from opdock.onnx.importer import import_model
from opdock.onnx.schemas import NEWEST_OPSET
from opdock.onnx.tensors import read_tensor
from opdock.runtime.model import Model, load

_LOAD_OPTIONS = ("backend", "precision", "threads", "overrides", "onnx_reference")


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._names = [spec.name for spec in model.outputs]
        self._outputs = base.namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name, in order, or a single one bare. The outputs go by position or by name."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(self.model.inputs):
                raise InputError(f"the model has {len(self.model.inputs)} inputs, not {len(given)}")
            inputs = {spec.name: item for spec, item in zip(self.model.inputs, given, strict=True)}
        results = self.model.run({name: _decoded(item) for name, item in inputs.items()})
        return self._outputs(*(results[name] for name in self._names))


def _decoded(item: Any) -> Any:
    return read_tensor(item) if isinstance(item, onnx.TensorProto) else item


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            import_model(model, onnx_reference=kwargs.get("onnx_reference"))
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise InputError(f"ONNX's device must be 'CPU', not {device!r}; choose other hardware with backend=")
        # ONNX's test runner passes its tolerances here too.
        return PreparedModel(load(model, **{name: kwargs[name] for name in _LOAD_OPTIONS if name in kwargs}))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise InputError(f"the node has {len(names)} inputs, not {len(inputs)}")
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [_described(name, item) for name, item in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opsets = {node.domain: 1, "": kwargs.get("opset_version", NEWEST_OPSET)}
        model = onnx.helper.make_model(
            graph, opset_imports=[onnx.helper.make_opsetid(*item) for item in opsets.items()]
        )
        return cls.run_model(model, feeds, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


def _described(name: str, item: Any) -> onnx.ValueInfoProto:
    if not isinstance(item, np.ndarray | np.generic):
        return onnx.ValueInfoProto(name=name)
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(item.dtype), item.shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
