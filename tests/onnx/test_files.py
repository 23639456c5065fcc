"""Where models and their weights come from."""

import gzip
import os
import sys

import numpy as np
import onnx
import pytest

import opdock
from opdock.ir.mapped import SMALLEST_MAPPED

from .nets import F32, Net, assert_same, code, draw, ints, session


def product(rows=200, columns=50, seed=0):
    net, x, weights = Net(), draw(2, rows), draw(rows, columns, seed=seed)
    return net.model(net.MatMul(net.input(x, name="x"), net.constant(weights, "w"))), {"x": x}, x @ weights


def only_output(source, feeds):
    (result,) = opdock.load(source).run(feeds).values()
    return result


def move_out(tensor, **entries):
    data = tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return data


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.SerializeToString())
    return path


def test_every_kind_of_source(tmp_path):
    model, feeds, wanted = product()
    before = model.SerializeToString()
    path = write(tmp_path / "módel name.json", model)
    for source in model, before, bytearray(before), path, str(path):
        assert_same(only_output(source, feeds), wanted, atol=1e-4)
    assert model.SerializeToString() == before


def test_large_tensors_in_nodes_and_subgraphs():
    net, branch, stored = Net(), Net(), draw(2, 9000)
    graph = branch.graph(branch.Add(net.Constant(value=onnx.numpy_helper.from_array(stored[0])), stored[1]))
    model = net.model(net.If(net.input(True), then_branch=graph, else_branch=graph))
    assert_same(only_output(model.SerializeToString(), net.feeds), stored.sum(0))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"hello, world\n", "is not an ONNX model"),
        (b'{"model_type": "bert"}' * 2000, "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(50), "zip archive"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (product()[0].SerializeToString()[:30000], "cut short"),
        (onnx.ModelProto(ir_version=8).SerializeToString(), "no graph"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_file_that_is_no_model(tmp_path, data, cause):
    with pytest.raises(opdock.ModelError, match=cause) as raised:
        opdock.load(write(tmp_path / "wrong.onnx", data))
    assert "wrong.onnx" in str(raised.value)


def test_a_source_that_is_no_file(tmp_path):
    for source, cause in (
        (tmp_path / "gone", "No such file"),
        (tmp_path, "not a file"),
        (7, "not int"),
        ("hf://a", "form"),
    ):
        with pytest.raises(opdock.Error, match=cause):
            opdock.load(source)


def test_external_data_as_onnx_saves_it(tmp_path, monkeypatch):
    model, feeds, wanted = product()
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    monkeypatch.chdir(tmp_path)
    assert_same(only_output("model.onnx", feeds), wanted, atol=1e-4)
    with pytest.raises(opdock.ModelError, match="loaded by its path"):
        opdock.load((tmp_path / "model.onnx").read_bytes())


def test_external_data_in_a_subfolder_at_an_odd_offset(tmp_path):
    model, feeds, wanted = product()
    write(
        tmp_path / "data" / "w", b"odd" + move_out(model.graph.initializer[0], location="./data/w", offset=3) + b"end"
    )
    assert_same(only_output(write(tmp_path / "model.onnx", model), feeds), wanted, atol=1e-4)


@pytest.mark.parametrize(
    "location", ["../private", "{}/private", "a/../../private", "link", "up/private", "..\\private"]
)
def test_external_data_stays_in_the_folder(tmp_path, location):
    model, _, _ = product()
    write(tmp_path / "private", move_out(model.graph.initializer[0], location=location.format(tmp_path)))
    path = write(tmp_path / "model" / "model.onnx", model)
    (path.parent / "link").symlink_to(tmp_path / "private")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(opdock.ModelError, match="outside the model's folder"):
        opdock.load(path)


@pytest.mark.parametrize(
    "entries",
    [{"offset": 1}, {"offset": -4}, {"length": 8}, {"length": 2**62}, {"offset": "far"}, {"location": "gone"}],
    ids=str,
)
def test_external_data_stays_in_its_file(tmp_path, entries):
    model, _, _ = product()
    write(tmp_path / "data", move_out(model.graph.initializer[0], **{"location": "data", **entries}))
    with pytest.raises(opdock.ModelError, match="the tensor 'w'"):
        opdock.load(write(tmp_path / "model.onnx", model))


def test_a_model_in_the_hugging_face_cache(tmp_path):
    model, feeds, wanted = product()
    write(tmp_path / "blobs" / "2", move_out(model.graph.initializer[0], location="model.onnx_data"))
    write(tmp_path / "blobs" / "1", model)
    (folder := tmp_path / "snapshots" / "main" / "onnx").mkdir(parents=True)
    (folder / "model.onnx").symlink_to("../../../blobs/1")
    (folder / "model.onnx_data").symlink_to("../../../blobs/2")
    assert_same(only_output(folder / "model.onnx", feeds), wanted, atol=1e-4)
    (tmp_path / "blobs" / "2").rename(tmp_path / "private")
    (tmp_path / "blobs" / "2").symlink_to(tmp_path / "private")
    with pytest.raises(opdock.ModelError, match="outside the model's folder"):
        opdock.load(folder / "model.onnx")


def test_the_hub_is_asked_for_external_data_too(tmp_path, monkeypatch):
    model, feeds, wanted = product()
    write(tmp_path / "onnx" / "data", move_out(model.graph.initializer[0], location="data"))
    write(tmp_path / "onnx" / "model.onnx", model)
    asked = []

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_same(only_output("hf://owner/repo@v2/onnx/model.onnx", feeds), wanted, atol=1e-4)
    assert asked == [("owner/repo", "onnx/model.onnx", "v2"), ("owner/repo", "onnx/data", "v2")]


def test_minilm_from_the_hub_on_a_padded_batch():
    from opdock.runtime.hub import download

    address = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    ids = ints([101, 7592, 2088, 2003, 102], [101, 2748, 102, 0, 0])
    feeds = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}
    assert_same([only_output(address, feeds)], session(str(download(address))).run(None, feeds), atol=1e-4)


def resident():
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="it needs sparse files and /proc")
def test_weights_over_two_gib_are_mapped_not_read(tmp_path):
    net, rows, last = Net(), 3 << 18, draw(1024)
    y = net.Gather(net.constant(F32(0), "table"), net.input(ints(0, rows - 1)))
    net.initializers[0].dims[:] = rows, 1024
    move_out(net.initializers[0], location="table")
    with (tmp_path / "table").open("wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())
    path, before = write(tmp_path / "model.onnx", net.model(y)), resident()
    model = opdock.load(path)
    assert_same(model.run(net.feeds)[y], np.stack([last * 0, last]))
    assert resident() - before < 500 << 20


def test_a_small_model_outlives_its_file(tmp_path):
    model, feeds, wanted = product()
    loaded = opdock.load(write(tmp_path / "model.onnx", model))
    write(tmp_path / "model.onnx", b"")
    assert_same(list(loaded.run(feeds).values()), [wanted], atol=1e-4)


def test_a_mapped_file_may_be_replaced_but_not_overwritten(tmp_path):
    model, feeds, wanted = product(columns=SMALLEST_MAPPED // 800 + 1)
    path = write(tmp_path / "model.onnx", model)
    replaced = opdock.load(path)
    write(tmp_path / "new", model).replace(path)
    overwritten = opdock.load(path)
    write(path, b"")
    assert_same(list(replaced.run(feeds).values()), [wanted], atol=1e-4)
    with pytest.raises(opdock.ModelError, match="was overwritten"):
        overwritten.run(feeds)


@pytest.mark.parametrize("name", ["FLOAT16", "BFLOAT16", "INT4", "UINT2", "FLOAT8E5M2", "BOOL", "UINT64", "DOUBLE"])
@pytest.mark.parametrize("count", [5, 70001])
def test_element_types_in_every_storage(name, count):
    kind = onnx.TensorProto.DataType.Value(name)
    array = (np.arange(count) % 3 % 2).astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
    for tensor in onnx.numpy_helper.from_array(array), onnx.helper.make_tensor("", kind, [count], array):
        net = Net()
        model = net.model(net.Cast(net.Constant(value=tensor), to=code(F32)))
        assert_same(only_output(model.SerializeToString(), {}), array.astype(F32))


@pytest.mark.parametrize("indices", [ints(1, 5), ints([0, 1], [1, 2])])
def test_sparse_initializers(indices):
    net = Net()
    model = net.model(net.Neg("s"))
    values, positions = onnx.numpy_helper.from_array(F32([3, 4]), "s"), onnx.numpy_helper.from_array(indices)
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, positions, [2, 3]))
    assert_same(only_output(model, {}), -F32([[0, 3, 0], [0, 0, 4]]))
