"""RNN, GRU and LSTM. The products with the inputs are one MatMul for all steps; backends see the rest as Recurrence."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opdock.definitions.checks import common_dtype, evaluated, one_of, require
from opdock.definitions.creation import full, iota
from opdock.definitions.movement import concat, gather, gather_points, reverse_sequence, stack
from opdock.definitions.pointwise import clip as clipped
from opdock.definitions.pointwise import elu, hard_sigmoid, leaky_relu, relu, sigmoid, softplus, widen
from opdock.definitions.primitives import abs_, cast, tanh, where
from opdock.definitions.views import conform, flip, move_axis, narrow, select, split, transpose, with_shape
from opdock.ir import dims
from opdock.ir.dtypes import FLOATS, INT64, Array
from opdock.ir.graph import Node, Value
from opdock.ir.operator import define, emit_several

# An activation is its name in lower case, then its parameters.
Activation: TypeAlias = tuple[Any, ...]
_Function: TypeAlias = Callable[[Value], Value]

MOST_UNROLLED_STEPS = 2048
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULT_ACTIVATIONS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}
# Each function, and the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (relu, ()),
    "tanh": (tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softplus": (softplus, ()),
    "softsign": (lambda x: x / (abs_(x) + 1), ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: leaky_relu(x, alpha=alpha), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "elu": (lambda x, alpha: elu(x, alpha=alpha), (1.0,)),
}


@define("Recurrence", "products, R, initial, extra? -> states")
def recurrence(
    products: Value,
    r: Value,
    initial: Value,
    extra: Value | None = None,
    *,
    cell: str,
    activations: tuple[Activation, ...],
    clip: float | None = None,
    variant: bool = False,
) -> Value:
    """The state after every step of one cell, run forward, as `[steps, kinds, batch, hidden]`.

    `products` is `[steps, batch, gates * hidden]`, with the biases in it, and `r` is `[hidden, gates * hidden]`. Gates
    are in ONNX's order. `initial` is `[kinds, batch, hidden]`: the hidden state and, for an LSTM, then the cell state.
    `variant` is an LSTM's `input_forget` or a GRU's `linear_before_reset`. `extra` is an LSTM's peepholes, or the
    recurrent bias of that GRU's last gate.
    """
    inputs = [products, r, initial, *([] if extra is None else [extra])]
    output = (common_dtype(*inputs, among=FLOATS), (products.shape[0], *initial.shape))
    return emit_several(inputs, [output], cell=cell, activations=activations, clip=clip, variant=variant)[0]


def is_plain(node: Node) -> bool:
    """Whether a Recurrence has the cell that PyTorch and Keras export, which is the one worth a kernel."""
    given, cell = node.attributes, node.attributes["cell"]
    usual = given["activations"] == tuple((name,) for name in _DEFAULT_ACTIVATIONS[cell]) and given["clip"] is None
    return bool(usual and given["variant"] == (len(node.inputs) == 4) == (cell == "GRU"))


def _step(products: Value, r: Value, state: list[Value], extra: Value | None, **attributes: Any) -> list[Value]:
    def activation(name: str, *parameters: float) -> _Function:
        return lambda x: _ACTIVATIONS[name][0](x, *parameters)

    def gate(function: _Function, x: Value) -> Value:
        return function(x if limit is None else clipped(x, -limit, limit))

    f, *others = (activation(*item) for item in attributes["activations"])
    cell, limit, variant, hidden = attributes["cell"], attributes["clip"], attributes["variant"], state[0]
    if cell == "RNN":
        return [gate(f, hidden @ r + products)]
    if cell == "GRU":
        size, given = hidden.shape[1], split(products, axis=1, num_outputs=3)
        fed_back = split(hidden @ (r if variant else narrow(r, 1, 0, 2 * size)), axis=1, num_outputs=2 + variant)
        update, reset = gate(f, fed_back[0] + given[0]), gate(f, fed_back[1] + given[1])
        kept = reset * (fed_back[2] + extra) if variant else (reset * hidden) @ narrow(r, 1, 2 * size, size)
        return [(1 - update) * gate(others[0], kept + given[2]) + update * hidden]
    entering, leaving, staying, candidate = split(hidden @ r + products, axis=1, num_outputs=4)
    peepholes = None if extra is None else split(extra, num_outputs=3)
    if peepholes:
        entering, staying = entering + peepholes[0] * state[1], staying + peepholes[2] * state[1]
    entering = gate(f, entering)
    memory = (1 - entering if variant else gate(f, staying)) * state[1] + entering * gate(others[0], candidate)
    return [gate(f, leaving + peepholes[1] * memory if peepholes else leaving) * others[1](memory), memory]


def _unrolled(products: Value, r: Value, initial: Value, extra: Value | None = None, **attributes: Any) -> Value:
    state, states = [select(initial, 0, kind) for kind in range(initial.shape[0])], []
    for step in range(products.shape[0]):
        state = _step(select(products, 0, step), r, state, extra, **attributes)
        states += state
    return with_shape(concat(*states, axis=0), products.shape[0], *initial.shape)


@recurrence.decomposes
def _(products: Value, *others: Value, **attributes: Any) -> Value | None:
    bearable = dims.assume_at_most(products.shape[0], MOST_UNROLLED_STEPS)
    return _unrolled(products, *others, **attributes) if bearable else None


@recurrence.computes
def _(products: Array, r: Array, initial: Array, *extra: Array, **attributes: Any) -> Array:
    states = [initial[None]]
    for step in products:
        states += evaluated(_unrolled, step[None], r, states[-1][0], *extra, **attributes)
    return np.concatenate(states[1:])


def _activations(
    cell: str, directions: int, names: Sequence[str] | None, alphas: Sequence[float], betas: Sequence[float]
) -> list[tuple[Activation, ...]]:
    """For each direction. An activation takes the next alpha and beta only if it has such a parameter."""
    count, parameters = len(_DEFAULT_ACTIVATIONS[cell]), (iter(alphas), iter(betas))
    names = [name.lower() for name in names or _DEFAULT_ACTIVATIONS[cell] * directions]
    require(len(names) >= count * directions, f"it takes {count * directions} activations, not {len(names)}")
    for name in names:
        one_of("an activation", name, *_ACTIVATIONS)
    chosen = [(name, *map(next, parameters, _ACTIVATIONS[name][1])) for name in names]
    return [tuple(chosen[count * index : count * (index + 1)]) for index in range(directions)]


def _layer(
    cell: str,
    inputs: Sequence[Value | None],
    variant: int,
    hidden_size: int | None,
    direction: str,
    layout: int,
    activations: Sequence[str] | None,
    activation_alpha: Sequence[float],
    activation_beta: Sequence[float],
    clip: float | None,
) -> tuple[Value, ...]:
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    x, w, r, bias, lengths, *initials, peepholes = inputs
    assert x is not None and w is not None and r is not None  # noqa: PT018
    dtype = common_dtype(*(part for part in inputs if part is not None and part is not lengths), among=FLOATS)
    require(x.rank == w.rank == r.rank == 3, f"X, W and R must have three axes, but are {x}, {w} and {r}")
    x, count = widen(move_axis(x, 0, 1) if layout else x), 2 if direction == "bidirectional" else 1
    (steps, batch, _), size = x.shape, hidden_size or r.shape[2]
    width = _GATES[cell] * size

    def checked(part: Value | None, *shape: dims.Dim) -> Value:
        return full((count, *shape), 0, x.dtype) if part is None else widen(conform(part, (count, *shape)))

    w, r, bias = checked(w, width, w.shape[2]), checked(r, width, size), checked(bias, 2 * width)
    starts = [checked(move_axis(part, 0, 1) if layout and part else part, batch, size) for part in initials]
    functions = _activations(cell, count, activations, activation_alpha, activation_beta)
    if lengths is not None:
        lengths = cast(conform(lengths, (batch,)), to=INT64)
        lengths = gather(iota(length=steps + 1), where(lengths < 0, lengths - (steps + 1), lengths))  # checks the range
    outputs, finals = [], []
    for index in range(count):
        backward = direction == "reverse" or index == 1
        forward_bias, recurrent_bias = split(select(bias, 0, index), num_outputs=2)
        extra = None if peepholes is None else select(checked(peepholes, 3 * size), 0, index)
        if cell == "GRU" and variant:
            extra = narrow(recurrent_bias, 0, 2 * size, size)
            recurrent_bias = concat(narrow(recurrent_bias, 0, 0, 2 * size), full((size,), 0, x.dtype), axis=0)
        products = _reversed(x, lengths) if backward else x
        products = products @ transpose(select(w, 0, index)) + (forward_bias + recurrent_bias)
        initial = stack([select(start, 0, index) for start in starts], 0)
        attributes = {"cell": cell, "activations": functions[index], "clip": clip, "variant": bool(variant)}
        states = recurrence(products, transpose(select(r, 0, index)), initial, extra, **attributes)
        y, final = _within(states, lengths) if steps != 0 else (select(states, 1, 0), initial)
        outputs.append(_reversed(y, lengths) if backward else y)
        finals.append(final)
    y, last = stack(outputs, 1), stack(finals, 2 if layout else 1)
    results = [move_axis(y, 2, 0) if layout else y, *(select(last, 0, kind) for kind in range(len(starts)))]
    return tuple(cast(result, to=dtype) for result in results)


def _reversed(x: Value, lengths: Value | None) -> Value:
    return flip(x, 0) if lengths is None else reverse_sequence(x, lengths)


def _within(states: Value, lengths: Value | None) -> tuple[Value, Value]:
    """The hidden states, zero after each sequence's end, and all the states at that end."""
    steps, _, batch, _ = states.shape
    if lengths is None:
        return select(states, 1, 0), select(states, 0, steps - 1)
    column = with_shape(lengths, batch, 1)
    final = move_axis(gather_points(move_axis(states, 2, 1), [lengths - 1, iota(length=batch)]), 0, 1)
    running = with_shape(iota(length=steps), steps, 1, 1) < column
    return where(running, select(states, 1, 0), 0), where(column > 0, final, 0)


@define("LSTM", "X, W, R, B?, sequence_lens?, initial_h?, initial_c?, P? -> Y?, Y_h?, Y_c?")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    options = hidden_size, direction, layout, activations, activation_alpha, activation_beta, clip
    return _layer("LSTM", [x, w, r, bias, lengths, initial_h, initial_c, peepholes], input_forget, *options)


@define("GRU", "X, W, R, B?, sequence_lens?, initial_h? -> Y?, Y_h?")
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    options = hidden_size, direction, layout, activations, activation_alpha, activation_beta, clip
    return _layer("GRU", [x, w, r, bias, lengths, initial_h, None], linear_before_reset, *options)


@define("RNN", "X, W, R, B?, sequence_lens?, initial_h? -> Y?, Y_h?")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
) -> tuple[Value, ...]:
    options = hidden_size, direction, layout, activations, activation_alpha, activation_beta, clip
    return _layer("RNN", [x, w, r, bias, lengths, initial_h, None], 0, *options)
