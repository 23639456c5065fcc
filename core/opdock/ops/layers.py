"""Products, convolutions, pools and LSTM. Images are `[batch, channels, ...]`, with one to three spatial axes."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack

from opdock.ops.forms import Ints, Operand, Options, WindowOptions, binary, one, several
from opdock.runtime.tensor import Tensor

matmul = binary("MatMul", "matmul", "The matrix product, as NumPy's: leading axes broadcast, and vectors are allowed.")


def gemm(
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    **options: Unpack[Options],
) -> Tensor:
    """alpha * a @ b + beta * c, for matrices that may be transposed first. `c` broadcasts."""
    return one("Gemm", (a, b, c), options, alpha=alpha, beta=beta, transA=trans_a, transB=trans_b)


def conv(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **options: Unpack[WindowOptions],
) -> Tensor:
    """A convolution by `w` of `[outputs, channels / group, ...]`. It takes strides, dilations, pads and auto_pad."""
    return one("Conv", (x, w, bias), options, group=group, kernel_shape=kernel_shape)


def conv_transpose(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **options: Unpack[WindowOptions],
) -> Tensor:
    """The transpose of `conv`, by `w` of `[channels, outputs / group, ...]`, with the same geometry keywords."""
    extent = {"output_padding": output_padding, "output_shape": output_shape}
    return one("ConvTranspose", (x, w, bias), options, group=group, kernel_shape=kernel_shape, **extent)


def max_pool(
    x: Operand,
    kernel_shape: Sequence[int],
    *,
    ceil_mode: bool = False,
    return_indices: bool = False,
    storage_order: int = 0,
    **options: Unpack[WindowOptions],
) -> Any:
    """Each window's maximum, with `conv`'s geometry keywords. `return_indices` adds those that `max_unpool` takes."""
    indices = {"storage_order": storage_order, "output_count": 1 + return_indices}
    return several("MaxPool", (x,), options, kernel_shape=kernel_shape, ceil_mode=ceil_mode, **indices)


def average_pool(
    x: Operand,
    kernel_shape: Sequence[int],
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    **options: Unpack[WindowOptions],
) -> Tensor:
    """Each window's mean, with `conv`'s geometry keywords."""
    edges = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return one("AveragePool", (x,), options, kernel_shape=kernel_shape, **edges)


def lp_pool(
    x: Operand, kernel_shape: Sequence[int], *, p: int = 2, ceil_mode: bool = False, **options: Unpack[WindowOptions]
) -> Tensor:
    """Each window's p-norm, with `conv`'s geometry keywords."""
    return one("LpPool", (x,), options, kernel_shape=kernel_shape, p=p, ceil_mode=ceil_mode)


def max_unpool(
    x: Operand,
    indices: Operand,
    kernel_shape: Sequence[int],
    *,
    strides: Ints = None,
    pads: Ints = None,
    output_shape: Ints = None,
    **options: Unpack[Options],
) -> Tensor:
    """Zeros, with each element of `x` where `max_pool` found it."""
    geometry = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "output_shape": output_shape}
    return one("MaxUnpool", (x, indices), options, **geometry)


def lstm(
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand | None = None,
    sequence_lens: Operand | None = None,
    initial_h: Operand | None = None,
    initial_c: Operand | None = None,
    peepholes: Operand | None = None,
    *,
    hidden_size: int | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    layout: int = 0,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    clip: float | None = None,
    input_forget: bool = False,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor, Tensor]:
    """ONNX's LSTM over `x` of `[steps, batch, features]`, with the gates in the order input, output, forget, cell.

    It returns every step's hidden state, the last hidden state and the last cell state.
    """
    outputs: tuple[Tensor, Tensor, Tensor] = several(
        "LSTM",
        (x, w, r, bias, sequence_lens, initial_h, initial_c, peepholes),
        options,
        hidden_size=hidden_size,
        direction=direction,
        layout=layout,
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        input_forget=input_forget,
    )
    return outputs
