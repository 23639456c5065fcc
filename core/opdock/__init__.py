"""opdock runs tensor operators and whole ONNX models on backends that are plugins."""

from opdock.errors import BackendError, Error, InputError, ModelError, UnsupportedError
from opdock.ir.spec import Quantization, TensorSpec
from opdock.plugin.discovery import backends
from opdock.runtime.model import Model, load

__all__ = [
    "BackendError",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "Quantization",
    "TensorSpec",
    "UnsupportedError",
    "backends",
    "load",
]
