"""Arithmetic, comparisons and logic. Operands broadcast as in NumPy, and have one type. Integers wrap around."""
# ruff: noqa: A001 - ONNX's names

from collections.abc import Sequence
from typing import Any, Unpack

from opdock.ops.forms import Operand, Options, binary, flattened, one, several, unary
from opdock.plugin.backend import Precision
from opdock.runtime.eager import apply
from opdock.runtime.stream import Stream
from opdock.runtime.tensor import Tensor

abs = unary("Abs", "abs", "The absolute value.")
exp = unary("Exp", "exp", "e to the power of x.")
floor = unary("Floor", "floor", "The nearest whole number at or below x.")
log = unary("Log", "log", "The natural logarithm.")
neg = unary("Neg", "neg", "-x.")
round = unary("Round", "round", "The nearest whole number, with ties to even.")
sin = unary("Sin", "sin", "The sine of x in radians.")
sqrt = unary("Sqrt", "sqrt", "The square root.")
rsqrt = unary("Rsqrt", "rsqrt", "1 / sqrt(x).")

add = binary("Add", "add", "a + b.")
sub = binary("Sub", "sub", "a - b.")
div = binary("Div", "div", "a / b. Integers truncate toward zero, and dividing one by zero gives zero.")
pow = binary("Pow", "pow", "a to the power of b, in a's type. The types may differ.")
squared_diff = binary("SquaredDiff", "squared_diff", "(a - b) squared.")
complex_mul = binary("ComplexMul", "complex_mul", "The complex product, where the last axis is (real, imaginary).")

equal = binary("Equal", "equal", "a == b, as bool. NaN equals nothing.")
not_equal = binary("NotEqual", "not_equal", "a != b, as bool. It is true for NaN.")
less = binary("Less", "less", "a < b, as bool.")
less_or_equal = binary("LessOrEqual", "less_or_equal", "a <= b, as bool.")
greater = binary("Greater", "greater", "a > b, as bool.")
greater_or_equal = binary("GreaterOrEqual", "greater_or_equal", "a >= b, as bool.")

and_ = binary("And", "and_", "a and b, on bool.")
or_ = binary("Or", "or_", "a or b, on bool.")
not_ = unary("Not", "not_", "not x, on bool.")


def mul(
    a: Operand,
    b: Operand,
    *,
    saturate: bool = False,
    out: Tensor | None = None,
    precision: Precision = "exact",
    stream: Stream | None = None,
) -> Tensor:
    """a * b. With `saturate`, integers stop at their type's limits."""
    return apply("SaturatingMul" if saturate else "Mul", (a, b), out, precision, stream)  # type: ignore[no-any-return]


def max(*inputs: Operand | Sequence[Tensor], **options: Unpack[Options]) -> Tensor:
    """The largest of any number of operands, or of a `TensorList`, element by element. NaN wins."""
    return one("Max", flattened(inputs), options)


def min(*inputs: Operand | Sequence[Tensor], **options: Unpack[Options]) -> Tensor:
    """The smallest of any number of operands, or of a `TensorList`, element by element. NaN wins."""
    return one("Min", flattened(inputs), options)


def add_mul_add(
    a: Operand, b: Operand, scale: Operand, bias: Operand, *, return_sum: bool = False, **options: Unpack[Options]
) -> Any:
    """(a + b) * scale + bias. With `return_sum`, a tuple of that and a + b."""
    return several("AddMulAdd", (a, b, scale, bias), options, output_count=1 + return_sum)
