import onnx

import opdock
from tools.small_models import chain, noise, split_by_data


def test_it_shows_fusion_and_source_nodes(cli):
    first = cli("explain model.onnx --shape batch=3 --json")["steps"][0]
    assert first["sources"] == ["make_a", "make_b", "make_hidden"]
    assert (first["backend"], first["op"], first["outputs"]) == ("cpu", "MatMul", ["float32[3, 32]"])
    assert first["operations"] >= 2 * 3 * 16 * 32
    assert "make_a, make_b, make_hidden" in opdock.load("model.onnx").explain()


def test_a_thousand_nodes_fit_a_screen(cli):
    onnx.save(chain(334), "chain.onnx")
    text = cli("explain chain.onnx")
    assert text.startswith("1,002 nodes in 334 steps")
    assert len(text.splitlines()) <= 24
    assert len(cli("explain chain.onnx --all").splitlines()) > 334


def test_it_gives_the_reason_for_a_refusal(cli):
    report = cli("explain model.onnx --backend emulated_npu,cpu --json")
    assert {step["backend"] for step in report["steps"]} == {"cpu"}
    assert all("float32" in refusal["reason"] for refusal in report["refusals"])
    assert "emulated_npu refuses MatMul" in cli("explain model.onnx --backend emulated_npu,cpu")


def test_it_counts_the_bytes_that_cross_to_a_device(cli):
    line = "explain model.onnx --backend emulated_npu --precision fast --shape batch=3"
    assert cli(f"{line} --json")["copies"] == [
        {"tensor": "x", "source": "host", "destination": "emulated_npu", "nbytes": 3 * 16 * 4},
        {"tensor": "y", "source": "emulated_npu", "destination": "host", "nbytes": 3 * 4 * 4},
    ]
    assert "emulated_npu holds" in cli(line)
    assert "matrix" in cli(f"{line} --listing")


def test_it_follows_a_plan_that_data_splits():
    model = opdock.load(split_by_data())
    assert "cannot be planned without inputs" in model.explain()
    text = model.explain({"x": noise(40)})
    assert text.index("make_positive") < text.index("NonZero") < text.index("make_y")
