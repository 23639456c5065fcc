import numpy as np
import pytest

import opdock
from opdock import BoolArray, FloatArray, IntArray, Pack, Scalar, ScalarList, TensorList, ops


@pytest.fixture
def a():
    return opdock.tensor([1.5, 2.5], name="a")


@pytest.fixture
def b():
    return opdock.tensor([3.5], name="b")


def test_a_tensor_list_is_a_mutable_sequence(a, b):
    tensors = TensorList([a])
    tensors.add(b)
    tensors.insert(0, b)
    assert [x.name for x in tensors] == ["b", "a", "b"]
    assert (tensors.index(a), tensors.count(b), len(tensors[1:])) == (1, 2, 2)
    tensors.erase(0)
    tensors.remove(b)
    assert tensors.get(-1) is a
    assert b not in tensors
    tensors.clear()
    assert len(tensors) == 0


def test_a_tensor_list_refuses_other_things_and_positions(a):
    tensors = TensorList([a])
    for misuse in (lambda: tensors.add(np.ones(2)), lambda: tensors.get(1), lambda: tensors.erase(-2)):
        with pytest.raises(opdock.InputError):
            misuse()
    assert len(tensors) == 1


def test_a_shallow_copy_shares_elements_but_not_its_name(a):
    tensors = TensorList()
    tensors.add_shallow_copy(a).name = "other"
    a.write(0)
    assert (a.name, tensors[0].numpy().tolist()) == ("a", [0, 0])


def test_a_whole_list_casts_and_feeds_a_variadic_operator(a, b):
    integers = TensorList([a, b]).cast(np.int8)
    assert [(x.name, x.dtype) for x in integers] == [("a", np.int8), ("b", np.int8)]
    assert ops.concat(integers).numpy().tolist() == [1, 2, 3]
    assert ops.max(integers).numpy().tolist() == [3, 3]


def test_a_pack_keeps_const_and_mutable_apart(a, b):
    pack = Pack()
    assert pack.empty
    pack.add_const("A", a)
    pack.add(2, b)
    assert (pack.size, pack.empty, pack.get("A"), pack.get_const("missing")) == (2, False, None, None)
    assert pack.get_const("A") is a
    assert pack.get(2) is pack.get_const(2) is b


def test_adding_to_a_slot_replaces_it(a, b):
    pack = Pack(mutable={"A": a})
    pack.add_const("A", b)
    assert (pack.size, pack.get("A"), pack.get_const("A").name) == (1, None, "b")
    pack.remove("A")
    assert pack.empty


def test_a_pack_refuses_what_it_cannot_hold(a):
    for arguments in ([{"A": np.ones(2)}], [{1.5: a}], [{"A": a}, {"A": a}]):
        with pytest.raises(opdock.InputError):
            Pack(*arguments)


def test_attribute_values_are_typed():
    assert [Scalar(value).dtype for value in (True, 1, 1.0, np.int8(1))] == ["?", "i8", "f8", "i1"]
    assert Scalar(0.1, np.float16).value == float(np.float16(0.1))
    assert (IntArray(np.arange(2)), FloatArray([1, Scalar(2)]), BoolArray([1, False])) == (
        (0, 1),
        (1, 2),
        (True, False),
    )
    assert ScalarList([1, Scalar(2, np.uint8)]) == (Scalar(1), Scalar(2, np.uint8))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Scalar, ["1"]),
        (Scalar, [128, np.int8]),
        (Scalar, [1.5, np.int8]),
        (Scalar, [np.nan, np.int8]),
        (Scalar, [1e6, np.float16]),
        (Scalar, [2, bool]),
        (Scalar, [10**400, np.float64]),
        (IntArray, [[1.0]]),
        (IntArray, [[1 << 63]]),
        (IntArray, [3]),
        (IntArray, [[[1]]]),
        (FloatArray, ["12"]),
        (BoolArray, [[2]]),
        (ScalarList, [[None]]),
    ],
)
def test_attribute_values_are_validated(kind, arguments):
    with pytest.raises(opdock.InputError):
        kind(*arguments)


def test_typed_and_plain_attributes_are_interchangeable():
    x = opdock.tensor([[-2.0, 4.0]])
    assert ops.leaky_relu(x, alpha=Scalar(0.5)).numpy().tolist() == [[-1, 4]]
    for perm in (IntArray([1, 0]), ScalarList([1, 0]), [1, 0], np.array([1, 0])):
        assert ops.transpose(x, perm).shape == (2, 1)
    with pytest.raises(opdock.InputError, match="Transpose's perm must be an integer"):
        ops.transpose(x, [1.5, 0])
