"""How far each operator may stray from the exact result. A backend has no say in these."""

import math

from opdock.ir.dtypes import DType, limits, widened

# In epsilons of the result. They are the limits of OpenCL C's full profile, or a little over.
FUNCTIONS = {"Exp": 4, "Expm1": 8, "Log": 4, "Log1p": 8, "Sin": 4, "Cos": 4, "Atan": 5, "Tanh": 8, "Erf": 16, "Pow": 16}
# Near their zeros these may also be off by one epsilon of 1.
PERIODIC = frozenset({"Sin", "Cos"})

# These round correctly. As steps of a formula, which a backend may rearrange, each gets `FORMULA_STEP` epsilons.
ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Sqrt"})
FORMULA_STEP = 2

# These only choose among their inputs' elements.
SELECTIONS = frozenset(
    {"Reshape", "Reindex", "Concat", "Pad", "Gather", "ReduceMax", "ReduceMin", "MaxPool", "TopIndices"}
)

# These add up their input's elements, or products of their two inputs' elements.
SUMS = frozenset({"ReduceSum", "SumPool", "CumSum", "MatMul", "Conv"})
# These multiply their input's elements, and may be off by an epsilon for each.
PRODUCTS = frozenset({"ReduceProd", "CumProd"})

# Their sums stay in float32 even under precision="fast", since a row's squares overflow float16.
ROWWISE = frozenset({"Softmax", "Normalize", "ReduceMean"})

# For an operator with a NumPy definition alone, in epsilons of its largest result; and for each weight of attention.
OTHERS = 32

# Under precision="fast": of the root of the sum of the squared products, and of the largest possible product.
FAST_PRODUCTS, FAST_SCALING = 2.0**-6, 2.0**-14


def epsilon(dtype: DType) -> float:
    return float(limits(dtype).eps)


def relative_error(epsilons: float, dtype: DType) -> float:
    """The 16-bit floats compute in float32, so they are never more than one of their own epsilons off."""
    return max(epsilons * epsilon(widened(dtype)), epsilon(dtype)) if epsilons else 0.0


def summation_error(length: int, dtype: DType) -> float:
    """Relative to the sum of the terms' magnitudes. It allows any order of addition, and Winograd's F(2,3)."""
    return (4 + math.sqrt(length)) * epsilon(widened(dtype))
