"""Writes one kernel. Sizes, strides and literals become arguments, so the text is shared across layers and shapes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from string import Template
from typing import Any

import numpy as np

from opdock.plugin import (
    Allocation,
    Array,
    Buffer,
    Dim,
    DType,
    Expression,
    Options,
    Shape,
    Term,
    View,
    dims,
    dtypes,
    merge_axes,
)
from opdock_opencl.spelling import Vectors, bits_of, scalar_name
from opdock_opencl.tiling import Tiling


@dataclass(frozen=True)
class Code:
    """A kernel's text, and the functions that it calls. Equal names mean equal texts."""

    name: str
    text: str
    functions: Mapping[str, str]


def link(codes: Iterable[Code], float64: bool) -> str:
    """One program of them all."""
    codes = list(codes)
    functions = {name: text for code in codes for name, text in code.functions.items()}
    pragmas = ["#pragma OPENCL FP_CONTRACT OFF", *["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] * float64]
    return "\n".join([*pragmas, *functions.values(), *(code.text for code in codes)])


@dataclass(frozen=True)
class Pointer:
    place: Allocation | Buffer  # a constant is already on the device
    offset: Dim  # in bytes
    elements: Dim


@dataclass(frozen=True)
class Dispatch:
    """One run of a kernel. It takes each pointer's memory, then a structure of their offsets, literals and sizes."""

    code: Code
    pointers: tuple[Pointer, ...]
    literals: tuple[int, ...]
    sizes: tuple[Dim, ...]
    groups: Dim
    group: int


@dataclass(frozen=True)
class Context:
    """What generators know of the device and of the program that they write for."""

    tiling: Tiling
    options: Options
    upload: Callable[[Array], Buffer]
    fault: View  # where a kernel reports an index out of range: a flag, the number of its step, the index and the size
    step_number: int

    def constant(self, key: Hashable, make: Callable[[], Array]) -> Buffer:
        """On the device once, for all of a model's plans."""
        return self.options.prepare(key, lambda: self.upload(make()))


class Source:
    """Everything declared here is in scope in the kernel's body, under the name that it was given."""

    def __init__(self, name: str, context: Context) -> None:
        self.name, self.context, self.width = name, context, context.tiling.width
        self._functions: dict[str, str] = {}
        self._declarations: list[str] = []
        self._pointers: dict[str, Pointer] = {}
        self._literals: list[int] = []
        self._sizes: dict[str, Dim] = {}
        self.constants(WIDTH=self.width)

    def vectors(self, dtype: DType) -> Vectors:
        return Vectors(dtype, self.width, self._functions)

    def constants(self, **numbers: int) -> None:
        """Numbers that the compiler must know. Each new value costs a build."""
        self._declarations += [f"enum {{ {name} = {int(number)} }};" for name, number in numbers.items()]

    def sizes(self, **sizes: Dim) -> None:
        self._sizes |= sizes

    def literal(self, number: Any, dtype: DType) -> str:
        """An expression for the number in every lane."""
        wide = dtypes.widened(dtype)
        with np.errstate(over="ignore"):
            self._literals.append(int(np.asarray(number).astype(wide).view(bits_of(wide))))
        bits = f"({scalar_name(bits_of(wide))})given.literal{len(self._literals) - 1}"
        return f"({self.vectors(wide).name})(as_{scalar_name(wide)}({bits}))"

    def pointer(self, name: str, pointer: Pointer, dtype: DType, *, writes: bool = False) -> None:
        kind = f"global {'' if writes else 'const '}{scalar_name(dtype)} *"
        self._declarations.append(f"{kind}{name} = ({kind})({name}_memory + given.{name}_offset);")
        self._pointers[name] = pointer

    def tensor(self, name: str, view: View, *, writes: bool = False) -> None:
        allocation, array = view.allocation, view.allocation.constant
        place = allocation if array is None else self.context.constant(allocation.key, lambda: array)
        reach = dims.maximum(allocation.nbytes // view.dtype.itemsize, dims.product(view.shape))
        self.pointer(name, Pointer(place, view.offset * view.dtype.itemsize, reach), view.dtype, writes=writes)

    def locate(self, index: str, shape: Shape, strides: Mapping[str, Shape], least: int = 2) -> str:
        """From a row-major position in `shape`, held in `index`, to each tensor's offset in `<tensor>_<index>`.

        Loops are made up to `least`, which costs a division and saves a build.
        """
        loops = merge_axes(shape, list(strides.values()))
        loops = [(1, (0,) * len(strides))] * (least - len(loops)) + loops
        key = f"{index}{len(self._sizes)}"
        lines = [f"int {key}_0 = {index};"]
        for axis in range(len(loops) - 1, 0, -1):
            self.sizes(**{f"{key}_size{axis}": loops[axis][0]})
            lines.append(f"const int {key}_{axis} = {key}_0 % {key}_size{axis}; {key}_0 /= {key}_size{axis};")
        for position, tensor in enumerate(strides):
            self.sizes(**{f"{key}_{tensor}{axis}": steps[position] for axis, (_, steps) in enumerate(loops)})
            terms = " + ".join(f"{key}_{axis} * {key}_{tensor}{axis}" for axis in range(len(loops)))
            lines.append(f"const int {tensor}_{index} = {terms};")
        return "\n".join(lines)

    def rows(self, views: Mapping[str, View], least: int = 2) -> str:
        """Locates `row` in views of one shape, whose last axis holds the columns."""
        self.sizes(**{f"{name}_stride": view.strides[-1] for name, view in views.items()})
        shape = next(iter(views.values())).shape[:-1]
        return self.locate("row", shape, {name: view.strides[:-1] for name, view in views.items()}, least)

    def load(self, name: str, dtype: DType) -> str:
        """The vector at `row` and `column` of one of those views, of which `count` columns are left."""
        return self.vectors(dtype).load(f"{name} + {name}_row + column * {name}_stride", f"{name}_stride", "count")

    def store(self, name: str, dtype: DType, value: str) -> str:
        address = f"{name} + {name}_row + column * {name}_stride"
        return self.vectors(dtype).store(value, address, f"{name}_stride", "count")

    def epilogue(self, expression: Expression | None, views: Iterable[View], least: int = 2) -> dict[str, str]:
        """Two fragments for the body: `$locate_results` for each row, and `$store_result` for each vector in it.

        `views` has the output and then the operands. The kernel leaves its own value, if it has one, in `result`.
        """
        output, *operands = views
        named = {f"operand{number}": view for number, view in enumerate(operands)}
        for name, view in {"out": output, **named}.items():
            self.tensor(name, view, writes=name == "out")
        lines: list[str] = []

        def assigned(value: str, dtype: DType) -> str:
            lines.append(f"const {self.vectors(dtype).name} term{len(lines)} = {value};")
            return f"term{len(lines) - 1}"

        def spell(term: Term, arguments: list[str], types: list[DType]) -> str:
            if term.op == "literal":
                return assigned(self.literal(term.literal, term.dtype), term.dtype)
            vectors = self.vectors(term.dtype)
            if term.op == "Cast":
                return assigned(vectors.rounded(vectors.cast(arguments[0], types[0])), term.dtype)
            return assigned(vectors.rounded(vectors.of(types[-1]).primitive(term.op, *arguments)), term.dtype)

        expression = expression or Expression((Term("input", output.dtype, leaf=len(operands)),))
        inputs = [assigned(self.load(name, view.dtype), view.dtype) for name, view in named.items()]
        own = [term.dtype for term in expression.terms if term.op == "input" and term.leaf == len(operands)]
        inputs += [assigned(self.vectors(dtype).rounded("result"), dtype) for dtype in own]
        value = expression.spell(inputs, spell)
        lines.append(self.store("out", output.dtype, value))
        return {"locate_results": self.rows({"out": output, **named}, least), "store_result": "\n".join(lines)}

    def dispatch(self, body: str, groups: Dim, group: int, **fragments: str) -> Dispatch:
        """Finishes the kernel, which runs in `groups` work-groups of `group` work-items."""
        fields = [
            *(f"ulong {name}_offset;" for name in self._pointers),
            *(f"ulong literal{number};" for number in range(len(self._literals))),
            *(f"int {name};" for name in self._sizes),
        ]
        lines = [
            f"typedef struct {{ {' '.join(fields)} }} @_given;",
            f"kernel __attribute__((reqd_work_group_size({group}, 1, 1)))",
            f"void @({''.join(f'global uchar *{name}_memory, ' for name in self._pointers)}const @_given given) {{",
            *self._declarations,
            *(f"const int {name} = given.{name};" for name in self._sizes),
            Template(body).substitute(fragments),
            "}",
        ]
        text = "\n".join(lines)
        name = f"{self.name}_{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"
        code = Code(name, text.replace("@", name), self._functions)
        pointers, sizes = tuple(self._pointers.values()), tuple(self._sizes.values())
        return Dispatch(code, pointers, tuple(self._literals), sizes, groups, group)
