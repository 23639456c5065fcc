"""Damaged models and damaged inputs either run or give an `opdock.Error`. OPDOCK_MUTANTS sets a longer range."""

import contextlib
import os
import random
import warnings

import numpy as np
import onnx
import pytest
from google.protobuf.message import Message
from onnx.backend.test.loader import load_model_tests

import opdock

from .nets import F32, decoded, ints

pytestmark = pytest.mark.usefixtures("scarce_memory")

SEEDS = range(*map(int, os.environ.get("OPDOCK_MUTANTS", "0:500").split(":")))
NUMBERS = [0, 1, -1, 2, -2, 3, 7, 2**31 - 1, -(2**31), 2**62, 2**63 - 1, -(2**63)]


def frozen(case):
    """Integer inputs, which are shapes, axes and indices, become initializers so that they are damaged too."""
    model, feeds = onnx.ModelProto(), {}
    model.CopyFrom(case.model)
    for info, given in zip(model.graph.input, case.data_sets[0][0], strict=True):
        if getattr(given, "dtype", None) == np.int64:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(given), info.name))
        else:
            feeds[info.name] = decoded(given)
    return model, feeds


@pytest.fixture(scope="module")
def originals():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    # A damaged trip count is a valid loop that never ends.
    cases = [
        case for case in cases if len(case.model.graph.node) < 20 and b"Loop" not in case.model.SerializeToString()
    ]
    return sorted(cases, key=lambda case: case.name)


def messages(message):
    yield message
    for _, value in message.ListFields():
        for item in [value] if isinstance(value, Message | str | bytes | int | float) else value:
            if isinstance(item, Message):
                yield from messages(item)


def damage_a_field(model, rng):
    """Attributes and tensors are the likeliest, as they get past the first checks."""
    parts = list(messages(model))
    inner = [part for part in parts if isinstance(part, onnx.AttributeProto | onnx.TensorProto)]
    part = rng.choice(inner if inner and rng.random() < 0.7 else parts)
    fields = [(field, value) for field, value in part.ListFields() if field.name != "name" or rng.random() < 0.2]
    if not fields:
        return
    field, value = rng.choice(fields)
    names = [name for node in model.graph.node for name in (node.op_type, *node.input, *node.output)]

    def other(old):
        if isinstance(old, bytes):
            count = len(old) // 8
            return ints(*(rng.choice([*NUMBERS, item, item]) for item in np.frombuffer(old, np.int64, count))).tobytes()
        if isinstance(old, float):
            return float(rng.choice(F32([0, -1, 1e30, np.inf, np.nan])))
        return rng.choice(["", *names] if isinstance(old, str) else NUMBERS)

    with contextlib.suppress(TypeError, ValueError):  # protobuf refuses some values itself
        if isinstance(value, str | bytes | int | float):
            setattr(part, field.name, other(value))
        elif isinstance(value, Message):
            part.ClearField(field.name)
        elif (action := rng.choice(["drop", "repeat", "change", "change"])) == "drop":
            del value[rng.randrange(len(value))]
        elif action == "repeat":
            value.append(rng.choice(value))
        else:
            position = rng.randrange(len(value))
            value[position] = other(value[position])


def damage_the_bytes(data, rng):
    position = rng.randrange(len(data))
    return data[:position] + rng.randbytes(rng.choice([0, 1, 1, 1, 2])) + data[position + rng.choice([1, 1, 1, 0, 9]) :]


@pytest.mark.parametrize("seed", SEEDS)
def test_mutant(originals, seed):
    rng = random.Random(seed)
    model, feeds = frozen(rng.choice(originals))
    if seed % 4:
        damage_a_field(model, rng)
    data = model.SerializeToString() if seed % 4 else damage_the_bytes(model.SerializeToString(), rng)
    runs_or_refuses(data, feeds)


def runs_or_refuses(model, feeds):
    try:
        loaded = opdock.load(model)
        outputs = loaded.run(feeds)
    except opdock.Error as error:
        assert str(error)  # noqa: PT017
    else:
        assert list(outputs) == list(dict.fromkeys(spec.name for spec in loaded.outputs))


def damage_an_array(array, rng):
    if array.ndim and rng.random() < 0.5:
        shape = list(array.shape)
        shape[rng.randrange(array.ndim)] = rng.choice([0, 1, 2, 3, 17])
        return np.resize(array, shape)
    array = array.copy()
    with np.errstate(all="ignore"):
        wild = np.array(rng.choice(NUMBERS if array.dtype.kind in "iu" else [np.nan, np.inf, -1e30, -1, 0]))
        array.flat[rng.randrange(array.size + 1) - 1 :] = wild.astype(array.dtype)
    return array


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_damaged_input(originals, seed):
    """The model is valid and declares every size as varying, so that only its operators stand in the way."""
    rng = random.Random(seed)
    case, model = rng.choice(originals), onnx.ModelProto()
    model.CopyFrom(case.model)
    for info in model.graph.input:
        for dim in info.type.tensor_type.shape.dim if info.type.HasField("tensor_type") else ():
            dim.Clear()
    feeds = {info.name: decoded(given) for info, given in zip(model.graph.input, case.data_sets[0][0], strict=True)}
    if names := [name for name, given in feeds.items() if hasattr(given, "dtype") and given.dtype != object]:
        name = rng.choice(names)
        feeds[name] = damage_an_array(np.asarray(feeds[name]), rng)
    runs_or_refuses(model, feeds)
