"""All that a backend may import, with `opdock.ir` and `opdock.definitions` for building graphs."""

from opdock.definitions.movement import index_error
from opdock.definitions.primitives import PRIMITIVES
from opdock.definitions.views import VIEWS, permutation
from opdock.definitions.windows import Window
from opdock.errors import BackendError, Error, InputError, ModelError, UnsupportedError
from opdock.graph.fuse import MAX_OPERANDS, Group, fuse
from opdock.graph.kernel import POINTWISE, Kernel
from opdock.graph.layout import Step
from opdock.graph.memory import Allocation, Arena, Order, View, dense_strides, merge_axes
from opdock.graph.rewrite import rewrite
from opdock.ir import dims, dtypes
from opdock.ir.dims import Dim, Shape, Size, Sizes
from opdock.ir.dtypes import Array, DType
from opdock.ir.expression import Expression, Term
from opdock.ir.graph import Graph, Node, Value, constant
from opdock.ir.operator import Operator, define, emit, emit_several
from opdock.ir.spec import TensorSpec
from opdock.plugin.backend import Backend, KernelTable, Options
from opdock.plugin.buffer import Buffer, HostBuffer, as_bytes
from opdock.plugin.hooks import CONTRACT, hookimpl
from opdock.plugin.host import HOST_COPY, HostCall, HostKernel, HostMemory, blame, trace_steps
from opdock.plugin.program import Launch, Program, StepInfo, StepTrace, count_operations, overwritable
from opdock.plugin.queue import Mark, Queue

__all__ = [
    "CONTRACT",
    "HOST_COPY",
    "MAX_OPERANDS",
    "POINTWISE",
    "PRIMITIVES",
    "VIEWS",
    "Allocation",
    "Arena",
    "Array",
    "Backend",
    "BackendError",
    "Buffer",
    "DType",
    "Dim",
    "Error",
    "Expression",
    "Graph",
    "Group",
    "HostBuffer",
    "HostCall",
    "HostKernel",
    "HostMemory",
    "InputError",
    "Kernel",
    "KernelTable",
    "Launch",
    "Mark",
    "ModelError",
    "Node",
    "Operator",
    "Options",
    "Order",
    "Program",
    "Queue",
    "Shape",
    "Size",
    "Sizes",
    "Step",
    "StepInfo",
    "StepTrace",
    "TensorSpec",
    "Term",
    "UnsupportedError",
    "Value",
    "View",
    "Window",
    "as_bytes",
    "blame",
    "constant",
    "count_operations",
    "define",
    "dense_strides",
    "dims",
    "dtypes",
    "emit",
    "emit_several",
    "fuse",
    "hookimpl",
    "index_error",
    "merge_axes",
    "overwritable",
    "permutation",
    "rewrite",
    "trace_steps",
]
