"""Element types and the primitives, in OpenCL C. Every value is a vector, so comparisons give masks of 0 and -1."""

from __future__ import annotations

from dataclasses import dataclass
from string import Template

import numpy as np

from opdock.plugin import DType, dtypes

_INTEGER_NAMES = {1: "char", 2: "short", 4: "int", 8: "long"}


def scalar_name(dtype: DType) -> str:
    """The type of an element in memory. Those that C lacks are their bits."""
    if dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        return "float" if dtype == dtypes.FLOAT32 else "double"
    return ("" if dtype in dtypes.SIGNED else "u") + _INTEGER_NAMES[dtype.itemsize]


def bits_of(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


_ANY_TYPE = {
    "Where": "convert_$Mask(a) != ($Mask)(0) ? b : c",
    "Equal": "convert_uchar$width(-(a == b))",
    "Less": "convert_uchar$width(-(a < b))",
}
_ON_FLOATS = {
    **_ANY_TYPE,
    **{op: f"a {sign} b" for op, sign in {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/"}.items()},
    **{op: f"{op.lower()}(a)" for op in ("Floor", "Sqrt", "Exp", "Log", "Sin", "Cos", "Atan", "Tanh", "Erf")},
    "Remainder": "fmod(a, b)",
    "Pow": "pow(a, b)",
    "Neg": "-a",
    "Abs": "fabs(a)",
    "Round": "rint(a)",
    "Max": "((a > b) | (a != a)) ? a : b",
    "Min": "((a < b) | (a != a)) ? a : b",
}
# Signed overflow is undefined in C, so what may overflow is done on the bits.
_ON_INTEGERS = {
    **_ANY_TYPE,
    **{op: f"as_$T(as_$Bits(a) {sign} as_$Bits(b))" for op, sign in {"Add": "+", "Sub": "-", "Mul": "*"}.items()},
    **{f"Bitwise{op}": f"a {sign} b" for op, sign in {"And": "&", "Or": "|", "Xor": "^"}.items()},
    "Neg": "as_$T(-as_$Bits(a))",
    "Abs": "as_$T(abs(a))",
    "Max": "max(a, b)",
    "Min": "min(a, b)",
    "Div": "b == ($T)(0) ? b : a / ($traps ? ($T)(1) : b)",
    "Remainder": "a % ($traps ? ($T)(1) : b)",
    "ShiftLeft": "as_$Bits(b) < ($Bits)($bits) ? as_$T(as_$Bits(a) << as_$Bits(b)) : ($T)(0)",
    "ShiftRight": "as_$Bits(b) < ($Bits)($bits) ? a >> b : a >> ($bits - 1) >> 1",
}

# Drivers' erf is slow, and GELU calls it on the widest tensors. Both polynomials are minimax fits.
_ERF_FLOAT32 = """
    const $T square = a * a, past = fmin(fabs(a), 4.0f) - 1.0f;
    $T near = 7.88912e-05f, far = 1.3316216e-4f;
    near = fma(near, square, ($T)(-8.0208416e-4f));    far = fma(far, past, ($T)(-1.6028468e-3f));
    near = fma(near, square, ($T)(5.189535e-3f));      far = fma(far, past, ($T)(9.567057e-3f));
    near = fma(near, square, ($T)(-2.6854444e-2f));    far = fma(far, past, ($T)(-4.1304123e-2f));
    near = fma(near, square, ($T)(0.112836f));         far = fma(far, past, ($T)(-0.8431671f));
    near = fma(near, square, ($T)(-0.37612626f));      far = fma(far, past, ($T)(-2.6389627f));
    near = fma(near, square, ($T)(0.12837917f));       far = fma(far, past, ($T)(-1.8496056f));
    return square > 1.0f ? copysign(1.0f - exp(far), a) : fma(near, a, a);"""

# The saturating conversions of some drivers go wrong at the limits and on NaN.
_FLOAT_TO_INTEGER = """
    const $From lowest = $lowest, beyond = $beyond;
    const $T inside = convert_$T(a < beyond ? fmax(a, lowest) : ($From)(0));
    return convert_$Mask(a >= beyond) ? ($T)($highest) : inside;"""

_DECODE = {
    dtypes.FLOAT16: "return vload_half$width(0, (const half *)&a);",
    dtypes.BFLOAT16: "return as_$T(convert_uint$width(a) << 16);",
}
_ENCODE = {
    dtypes.FLOAT16: "$Stored bits; vstore_half${width}_rte(a, 0, (half *)&bits); return bits;",
    dtypes.BFLOAT16: """
    const uint$width bits = as_uint$width(a), even = bits + 0x7fffu + (bits >> 16 & 1u);
    return convert_$Stored((a != a ? bits | 0x400000u : even) >> 16);""",
}

# Strides are arguments, so that one kernel serves every layout. Lanes past `count` repeat the last element.
_LOAD = """
    if (stride == 1 && count >= $width) return vload$width(0, at);
    if (stride == 0) return ($Stored)(*at);
    $element lanes[$width];
    for (int lane = 0; lane < $width; lane++) lanes[lane] = at[min(lane, count - 1) * stride];
    return vload$width(0, lanes);"""
_STORE = """
    if (stride == 1 && count >= $width) { vstore$width(a, 0, at); return; }
    $element lanes[$width];
    vstore$width(a, 0, lanes);
    for (int lane = 0; lane < $width && lane < count; lane++) at[lane * stride] = lanes[lane];"""


@dataclass(frozen=True)
class Vectors:
    """Spells operations on vectors of one type, and adds the functions that they call to `functions`."""

    dtype: DType
    width: int
    functions: dict[str, str]

    @property
    def scalar(self) -> str:
        """The type of a lane while it is computed on."""
        return scalar_name(dtypes.widened(self.dtype))

    @property
    def name(self) -> str:
        return f"{self.scalar}{self.width}"

    @property
    def mask(self) -> str:
        return f"{_INTEGER_NAMES[dtypes.widened(self.dtype).itemsize]}{self.width}"

    def of(self, dtype: DType) -> Vectors:
        return Vectors(dtype, self.width, self.functions)

    def _function(self, verb: str, signature: str, body: str, **words: object) -> str:
        name = f"{verb.lower()}_{self.dtype}x{self.width}"
        if name not in self.functions:
            element = scalar_name(self.dtype)
            types = {"T": self.name, "Mask": self.mask, "Bits": f"u{self.mask}", "Stored": f"{element}{self.width}"}
            text = Template(f"{signature.replace('(', f' {name}(', 1)} {{ {body} }}")
            self.functions[name] = text.substitute(types, element=element, width=self.width, **words)
        return name

    def decoded(self, stored: str) -> str:
        if self.dtype not in dtypes.HALVES:
            return stored
        return f"{self._function('decode', '$T($Stored a)', _DECODE[self.dtype])}({stored})"

    def encoded(self, value: str) -> str:
        if self.dtype not in dtypes.HALVES:
            return value
        return f"{self._function('encode', '$Stored($T a)', _ENCODE[self.dtype])}({value})"

    def rounded(self, value: str) -> str:
        return self.decoded(self.encoded(value))

    def load(self, address: str, stride: str, count: str) -> str:
        function = self._function("load", "$Stored(global const $element *at, int stride, int count)", _LOAD)
        return self.decoded(f"{function}({address}, {stride}, {count})")

    def store(self, value: str, address: str, stride: str, count: str) -> str:
        function = self._function("store", "void($Stored a, global $element *at, int stride, int count)", _STORE)
        return f"{function}({self.encoded(value)}, {address}, {stride}, {count});"

    def element(self, stored: str) -> str:
        """One element in memory, in every lane."""
        return self.decoded(f"({scalar_name(self.dtype)}{self.width})({stored})")

    def first_lanes(self, count: str, value: str, otherwise: str) -> str:
        lanes = ", ".join(map(str, range(self.width)))
        return f"(({self.mask})({lanes}) < ({self.mask})(min({count}, {self.width})) ? {value} : {otherwise})"

    def across_lanes(self, op: str, variable: str) -> str:
        """Leaves the combination of all lanes in each of them."""
        distances = [1 << bit for bit in range(self.width.bit_length() - 1)]
        swaps = ("".join(f"{lane ^ distance:x}" for lane in range(self.width)) for distance in distances)
        return "\n".join(f"{variable} = {self.primitive(op, variable, f'{variable}.s{swap}')};" for swap in swaps)

    def multiply_add(self, a: str, b: str, c: str) -> str:
        if self.dtype in dtypes.FLOATS:
            return f"fma({a}, {b}, {c})"
        return self.primitive("Add", self.primitive("Mul", a, b), c)

    def primitive(self, op: str, *arguments: str) -> str:
        """A primitive on operands of this type. The result is not rounded to 16 bits."""
        if self.dtype in dtypes.HALVES:
            return self.of(dtypes.FLOAT32).primitive(op, *arguments)
        spelling = (_ON_FLOATS if self.dtype in dtypes.FLOATS else _ON_INTEGERS)[op]
        if self.dtype == dtypes.FLOAT64 and op in ("Pow", "Remainder"):  # PoCL 3.1 gets wide vectors of these wrong
            lanes = (spelling.replace("a, b", f"a.s{lane:x}, b.s{lane:x}") for lane in range(self.width))
            spelling = f"($T)({', '.join(lanes)})"
        body = _ERF_FLOAT32 if (op, self.dtype) == ("Erf", dtypes.FLOAT32) else f"return {spelling};"
        parameters = "uchar$width a, $T b, $T c" if op == "Where" else "$T a, $T b" if arguments[1:] else "$T a"
        result = "uchar$width" if op in ("Equal", "Less") else "$T"
        traps = f"(b == ({self.name})(0))"
        if self.dtype in dtypes.SIGNED:
            traps += f" | ((b == ({self.name})(-1)) & (a == ({self.name})({np.iinfo(self.dtype).min + 1}L - 1)))"
        function = self._function(op, f"{result}({parameters})", body, bits=8 * self.dtype.itemsize, traps=f"({traps})")
        return f"{function}({', '.join(arguments)})"

    def cast(self, value: str, source: DType) -> str:
        """`value` as this type. The result is not rounded to 16 bits, unless rounding twice would change it."""
        origin = self.of(dtypes.widened(source))
        if self.dtype == dtypes.BOOL:
            return f"convert_{self.name}(-({value} != ({origin.name})(0)))"
        if (source, self.dtype) == (dtypes.FLOAT64, dtypes.FLOAT16):
            function = self._function("narrow", f"$Stored({origin.name} a)", _ENCODE[self.dtype])
            return self.decoded(f"{function}({value})")
        if source in dtypes.FLOATS and self.dtype in dtypes.INTEGERS:
            limits = np.iinfo(self.dtype)
            words = {"lowest": f"{limits.min}.0f", "beyond": f"{limits.max + 1}.0f", "highest": f"{limits.max}ul"}
            function = self._function(
                f"{origin.scalar}_to", "$T($From a)", _FLOAT_TO_INTEGER, From=origin.name, **words
            )
            return f"{function}({value})"
        return f"convert_{self.name}({value})"
