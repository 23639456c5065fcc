"""The `com.microsoft` operators that ONNX Runtime's optimiser and quantiser leave in published models."""

from opdock.definitions.microsoft import attention, blocks, layers, quantized

__all__ = ["attention", "blocks", "layers", "quantized"]
