"""The emulated NPU as the core sees it."""

from collections.abc import Sequence

from opdock.definitions.quantization import dequantize_linear, quantize_linear
from opdock.plugin import Backend, Graph, Node, Options, Program, Value, rewrite
from opdock_npu.compiler.kernels import COPIER, TYPES, NpuKernel, tensor_inputs
from opdock_npu.memory import DeviceBuffer, DeviceMemory
from opdock_npu.precision import is_float32_work
from opdock_npu.profile import BUILT_IN, Profile, load_profile

# Taken whole, because their parts would look like float32 work.
_CONVERSIONS = {operator.name: operator for operator in (quantize_linear, dequantize_linear)}


class NpuBackend(Backend):
    host_memory = False

    @classmethod
    def devices(cls) -> Sequence[str]:
        return [f"{name}: {load_profile(name)}" for name in BUILT_IN]

    def open(self, device: str | None) -> None:
        self.profile_name = device or BUILT_IN[0]
        self.profile = load_profile(self.profile_name)
        self.memory = DeviceMemory(self.profile.memory.bytes)

    def _current_profile(self) -> Profile:
        """A backend is opened once, but a user who explores designs edits the file between models."""
        if self.profile_name not in BUILT_IN:
            self.profile = load_profile(self.profile_name)
            self.memory.capacity = self.profile.memory.bytes
        return self.profile

    def allocate(self, nbytes: int) -> DeviceBuffer:
        return self.memory.allocate(nbytes)

    def refusal(self, node: Node, options: Options) -> str | None:
        if foreign := [value.dtype for value in (*tensor_inputs(node), *node.outputs) if value.dtype not in TYPES]:
            return f"it has no {foreign[0]}"
        if node.op in _CONVERSIONS and node.inputs[0].constant is None:
            return None
        if reason := super().refusal(node, options):
            return reason
        if not isinstance(kernel := options.select(node), NpuKernel | str):
            return f"the kernel from {kernel.package} is not written in its instructions"
        if options.precision == "exact" and is_float32_work(node):
            return "it has no float32, and would round to float16"
        return None

    def compile(self, graph: Graph, options: Options) -> Program:
        from opdock_npu.program import NpuProgram  # which loads Numba

        steps = self.schedule(rewrite(graph, _spell_out_conversion), options, COPIER)
        return NpuProgram(graph, steps, options, options.prepare(Profile, self._current_profile), self.allocate)


def _spell_out_conversion(node: Node) -> Value | None:
    definition = _CONVERSIONS[node.op].decompose if node.op in _CONVERSIONS else None
    return None if definition is None else definition(*node.inputs, **node.attributes)
