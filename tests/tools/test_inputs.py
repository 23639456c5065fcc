import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

import opdock
from opdock.tools.inputs import gather_feeds
from tools.small_models import parse

A, B = np.float32([[1.5, -2], [np.nan, 4]]), np.int64([[1, 2], [3, 2**60]])
TEXT = json.dumps({"a": [[1.5, -2], ["NaN", 4]], "b": B.tolist()}, indent=1)


@pytest.fixture
def model():
    return opdock.load(
        parse(
            "g (float[rows, 2] a, int64[rows, width] b) => (float[] c, int64[] d) { c = Identity(a) d = Identity(b) }"
        )
    )


@pytest.fixture(autouse=True)
def saved(folder):
    np.savez("both.npz", b=B, a=A)
    safetensors.numpy.save_file({"a": A, "b": B}, "both.safetensors")
    Path("both.json").write_text(TEXT)
    Path("windows.JSON").write_text(TEXT, "utf-8-sig", newline="\r\n")
    Path("powershell.json").write_text(TEXT, "utf-16")
    for name, array in {"a": A, "b": B, "first": A, "second": B, "lr=2": A}.items():
        np.save(name, array)
    np.savez("unnamed.npz", A)
    onnx.save_tensor(onnx.numpy_helper.from_array(A), "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(B, "b"), "input_1.pb")


@pytest.mark.parametrize(
    "arguments",
    [
        "both.npz",
        "both.safetensors",
        "both.json",
        "windows.JSON",
        "powershell.json",
        "b.npy a.npy",
        "first.npy second.npy",
        "second.npy a=first.npy",
        "lr=2.npy b=both.npz",
        "unnamed.npz b.npy",
        "input_1.pb input_0.pb",
    ],
)
def test_every_kind_of_file_gives_the_same_inputs(model, arguments):
    feeds, random = gather_feeds(model, arguments.split())
    np.testing.assert_equal(model.run(feeds), {"c": A, "d": B})
    assert not random


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".safetensors", ".pb", ".json", ".csv"])
@pytest.mark.parametrize("contents", [b"", b"\xff\x00 not tensors", b"PK\x03\x04 cut short", None])
def test_an_unreadable_file_is_named(model, suffix, contents):
    if contents is not None:
        Path(f"bad{suffix}").write_bytes(contents)
    with pytest.raises(opdock.InputError, match=f"bad{suffix}"):
        gather_feeds(model, [f"bad{suffix}"])


def test_a_pickle_is_never_loaded(model):
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(opdock.InputError, match=r"objects\.npy"):
        gather_feeds(model, ["objects.npy"])


@pytest.mark.parametrize("file", ["x.npy", "x.safetensors"])
def test_bfloat16_survives_a_file(file):
    x = np.array([1.5, -3], ml_dtypes.bfloat16)
    np.save("x.npy", x)
    safetensors.numpy.save_file({"x": x}, "x.safetensors")
    model = opdock.load(parse("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }"))
    assert model.run(gather_feeds(model, [file])[0])["y"].tolist() == [-1.5, 3]


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ("", [(1, 2), (1, 1)]),
        ("rows=3", [(3, 2), (3, 1)]),
        ("b=5x7", [(5, 2), (5, 7)]),
        ("4,2 width=6", [(4, 2), (4, 6)]),
    ],
)
def test_shapes_reach_inputs_that_share_a_dimension(model, shapes, expected):
    feeds, _ = gather_feeds(model, shapes=shapes.split())
    assert [array.shape for array in feeds.values()] == expected


def test_random_inputs_follow_the_seed(model):
    first, again, other = (gather_feeds(model, seed=seed)[0]["a"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_an_input_that_files_leave_out_is_random_only_on_request(model):
    assert list(gather_feeds(model, ["a.npy"])[0]) == ["a"]
    assert list(gather_feeds(model, ["a.npy"], ["b=2x3"])[0]) == ["a", "b"]


@pytest.mark.parametrize(
    ("files", "shapes", "cause"),
    [
        ("both.npz a.npy", "", "'a' is given twice"),
        ("both.npz first.npy", "", "no input left for first.npy"),
        ("c=both.npz", "", "none is named 'c'"),
        ("a.npy", "a=2x2", "both by a file and by --shape"),
        ("", "a=-1x2", "NAME=SIZES"),
        ("", "batch=2", "named dimensions are rows, width"),
        ("", "rows=99999999999", "over the limit"),
        ("", "a=0x99999999999x99999999999", "over the limit"),
    ],
)
def test_mistakes_name_their_cause(model, files, shapes, cause):
    with pytest.raises(opdock.InputError, match=cause):
        gather_feeds(model, files.split(), shapes.split())
