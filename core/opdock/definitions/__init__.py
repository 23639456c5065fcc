"""One definition per operator, a file per family. Importing this package registers them all."""

from opdock.definitions import (
    attention,
    convolution,
    creation,
    movement,
    normalization,
    pointwise,
    pooling,
    primitives,
    products,
    quantization,
    reductions,
    views,
)

__all__ = [
    "attention",
    "convolution",
    "creation",
    "movement",
    "normalization",
    "pointwise",
    "pooling",
    "primitives",
    "products",
    "quantization",
    "reductions",
    "views",
]
