"""The cpu backend."""

from collections.abc import Sequence

from opdock.plugin import Backend, Graph, Kernel, Node, Options, Program, Value, rewrite
from opdock_cpu.kernels.base import NativeKernel
from opdock_cpu.kernels.pointwise import Pointwise
from opdock_cpu.native.machine import default_threads, host
from opdock_cpu.program import NativeProgram


class CpuBackend(Backend):
    runs_definitions = True

    @classmethod
    def devices(cls) -> Sequence[str]:
        return [f"{host()}, {default_threads()} threads"]

    def kernel_for(self, node: Node, options: Options) -> Kernel | None:
        chosen: Kernel | None = node.attributes.get("kernel")
        return chosen if isinstance(chosen, NativeKernel) else super().kernel_for(node, options)

    def compile(self, graph: Graph, options: Options) -> Program:
        def lower(node: Node) -> Value | tuple[Value, ...] | None:
            kernel = None if "kernel" in node.attributes else self.kernel_for(node, options)
            return kernel.lower(node, options) if isinstance(kernel, NativeKernel) else None

        def widen(node: Node) -> tuple[Value, ...] | None:
            kernel = self.kernel_for(node, options)
            return kernel.widen(node) if isinstance(kernel, NativeKernel) else None

        steps = self.schedule(rewrite(rewrite(graph, widen), lower), options, Pointwise())
        return NativeProgram(steps, len(graph.inputs) + len(graph.outputs), options)
