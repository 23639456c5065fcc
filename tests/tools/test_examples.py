"""MiniLM is the real model. The other two need PyTorch to export, so small models with their interfaces stand in."""

import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import opdock
from tools.small_models import parse

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_the_demo_runs_on_the_cpu_and_the_npu(example, monkeypatch):
    installed = [info for info in opdock.backends() if info.name in ("cpu", "emulated_npu")]
    monkeypatch.setattr(opdock, "backends", lambda: installed)
    lines = example("demo.py")
    itself, kitten, shares, market = map(float, next(line for line in lines if line.startswith("1. ")).split()[-4:])
    assert itself > kitten > 0.5 > max(shares, market)
    errors = [float(line.split()[-1]) for line in lines if line.startswith(("cpu", "emulated_npu,cpu"))]
    assert len(errors) == 3
    assert max(errors) < 1e-2


def test_sentence_search_finds_the_meaning(example):
    Path("notes.txt").write_text("Water the ferns.\n\nThe train leaves at noon.\nBuy flour.\n", "utf-8-sig")
    assert example("sentence_search.py", "When does it depart?", "notes.txt")[0].endswith("The train leaves at noon.")


def test_image_classification_names_the_top_class(example):
    red_is_a_goldfish = np.zeros((3, 1000), np.float32)
    red_is_a_goldfish[0, 1] = 10
    graph = (
        "g (float[1, 3, 224, 224] x) => (float[1, 1000] y) { p = GlobalAveragePool(x) f = Flatten(p) y = MatMul(f, w) }"
    )
    onnx.save(parse(graph, w=red_is_a_goldfish), "classifier.onnx")
    Image.new("RGBA", (300, 200), "red").save("red.png")
    assert "100.0%  goldfish" in example("image_classification.py", "classifier.onnx", "red.png")[1]


def test_text_generation_feeds_its_cache_back_and_stops_at_the_end():
    """This model's next token is the length of its cache."""
    model = opdock.load(
        parse(
            """step (int64[1, tokens] input_ids, int64[1, earlier] past) => (float[] logits, int64[] present) {
                present = Concat<axis = 1>(past, input_ids)
                length = Shape<start = 1>(present)
                logits = Gather(table, length)
            }""",
            table=np.eye(9, dtype=np.float32)[:, None],
        )
    )
    generate = runpy.run_path(str(EXAMPLES / "text_generation.py"))["generate"]
    assert list(generate(model, [7, 7, 7], end=6)) == [3, 4, 5]
