import numpy as np
import pytest

import opdock
from definitions.oracle import Fixed, assert_agrees, assert_same, draw, run

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, *, directions=1, steps=4, lengths=None):
    width = 5 * GATES[op]
    weights = draw(directions, width, 2), draw(directions, width, 5) / 2, draw(directions, 2 * width)
    states = [draw(directions, 3, 5, seed=seed) for seed in range(2 if op == "LSTM" else 1)]
    return [draw(steps, 3, 2), *map(Fixed, weights), None if lengths is None else np.int32(lengths), *states]


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [4, 1, 3], [2, 0, 4]], ids=str)
def test_directions_and_lengths(op, direction, lengths):
    inputs = layer(op, directions=2 if direction == "bidirectional" else 1, lengths=lengths)
    assert_agrees(op, *inputs, hidden_size=5, direction=direction, outputs=len(inputs) - 4)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.5}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"activations": ["Sigmoid", "LeakyRelu", "Elu"], "activation_alpha": [0.3, 0.7]}),
        ("RNN", {"activations": ["Relu"], "clip": 0.5}),
    ],
    ids=str,
)
def test_variants(op, attributes):
    assert_agrees(op, *layer(op), hidden_size=5, outputs=2, **attributes)


@pytest.mark.parametrize("op", GATES)
def test_wide_layers_with_fed_weights(op):
    width, options = 150 * GATES[op], {"linear_before_reset": 1} if op == "GRU" else {}
    inputs = draw(5, 13, 7), draw(1, width, 7) / 3, draw(1, width, 150) / 12, draw(1, 2 * width)
    assert_agrees(op, *inputs, hidden_size=150, outputs=2, **options)


def test_peepholes():
    assert_agrees("LSTM", *layer("LSTM"), Fixed(draw(1, 15)), hidden_size=5, outputs=3)


def test_a_sequence_too_long_to_unroll():
    assert_agrees("RNN", *layer("RNN", steps=2100), hidden_size=5, outputs=2, activations=["Sigmoid"])


def test_padding_after_a_sequence_is_never_read():
    inputs = layer("LSTM", directions=2, lengths=[4, 1, 3])
    expected = run("LSTM", *inputs, direction="bidirectional", outputs=3)
    inputs[0][1:, 1] = np.nan
    for actual, wanted in zip(run("LSTM", *inputs, direction="bidirectional", outputs=3), expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("length", [5, -1])
def test_a_length_outside_the_sequence_is_refused(length):
    with pytest.raises(opdock.Error, match="out of range"):
        run("GRU", *layer("GRU", lengths=[4, length, 3]))
