"""opdock runs tensor operators and whole ONNX models on backends that are plugins."""

from opdock import ops
from opdock.errors import BackendError, Error, InputError, ModelError, StreamTimeoutError, UnsupportedError
from opdock.ir.spec import Quantization, TensorSpec
from opdock.plugin.discovery import backends
from opdock.runtime.attributes import BoolArray, FloatArray, IntArray, Scalar, ScalarList
from opdock.runtime.bound_model import BoundModel
from opdock.runtime.capture import Capture
from opdock.runtime.containers import Pack, TensorList
from opdock.runtime.creation import empty, from_dlpack, tensor, wrap, zeros
from opdock.runtime.executor import BoundExecutor, Executor, MemoryNeeds
from opdock.runtime.model import Model, load
from opdock.runtime.planning import plan, refusal, supports
from opdock.runtime.storage import Storage
from opdock.runtime.stream import Event, Stream
from opdock.runtime.tensor import Tensor
from opdock.tools.session import (
    ExecutionMode,
    GraphOptimizationLevel,
    InferenceSession,
    RunOptions,
    SessionOptions,
    get_available_providers,
)

__all__ = [
    "BackendError",
    "BoolArray",
    "BoundExecutor",
    "BoundModel",
    "Capture",
    "Error",
    "Event",
    "ExecutionMode",
    "Executor",
    "FloatArray",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "IntArray",
    "MemoryNeeds",
    "Model",
    "ModelError",
    "Pack",
    "Quantization",
    "RunOptions",
    "Scalar",
    "ScalarList",
    "SessionOptions",
    "Storage",
    "Stream",
    "StreamTimeoutError",
    "Tensor",
    "TensorList",
    "TensorSpec",
    "UnsupportedError",
    "backends",
    "empty",
    "from_dlpack",
    "get_available_providers",
    "load",
    "ops",
    "plan",
    "refusal",
    "supports",
    "tensor",
    "wrap",
    "zeros",
]
