import itertools
import json
from html.parser import HTMLParser
from pathlib import Path

import onnx
import pytest

from tools.small_models import perceptron, split_by_data

NPU = "--backend emulated_npu --precision fast"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_steps_have_times_operations_and_bytes(cli):
    report = cli("profile model.onnx --shape batch=3 --runs 2 --json")
    assert report["cycles"] is None
    assert report["seconds"] == pytest.approx(sum(timed["seconds"] for timed in report["steps"]))
    second = next(timed for timed in report["steps"] if "make_logits" in timed["step"]["sources"])
    assert second["seconds"] > 0
    assert (second["step"]["operations"], second["step"]["nbytes"]) == (2 * 3 * 32 * 4, 4 * (3 * 32 + 32 * 4 + 3 * 4))


def test_nodes_on_the_host_are_timed_too(cli):
    onnx.save(split_by_data(), "split.onnx")
    steps = cli("profile split.onnx --shape n=40 --runs 2 --json")["steps"]
    assert [timed["step"]["op"] for timed in steps if timed["step"]["backend"] == "host"] == ["NonZero"]


def test_the_trace_has_named_tracks_whose_slices_do_not_overlap(cli):
    report = cli(f"profile model.onnx {NPU} --trace trace.json --json")
    assert report["cycles"] == sum(timed["counters"]["cycles"] for timed in report["steps"]) > 0
    events = json.loads(Path("trace.json").read_bytes())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert {"emulated_npu", "core 0 matrix"} <= tracks.keys()
    for track in tracks.values():
        slices = sorted((event["ts"], event["dur"]) for event in events if event["ph"] == "X" and event["tid"] == track)
        assert all(start + length <= later + 1e-6 for (start, length), (later, _) in itertools.pairwise(slices))


def test_the_page_stands_alone_and_names_stay_text(cli):
    name = '</title></svg><script>alert("é")</script><img src=x>'
    model = perceptron()
    model.graph.node[0].name = name
    onnx.save(model, "<b>.onnx")
    cli("profile <b>.onnx --runs 1 --html page.html")
    page = Page("page.html")
    assert name in page.text
    assert "<b>.onnx" in page.text
    assert not {"script", "img", "b", "link"} & {tag for tag, _ in page.tags}
    assert all(attributes.get("href", "#").startswith("#") for _, attributes in page.tags)
    assert {"rect", "circle"} <= {tag for tag, _ in page.tags}
    assert ("path", "roof") in {(tag, attributes.get("class")) for tag, attributes in page.tags}


def test_the_page_shows_an_npus_units_and_buffers(cli):
    cli(f"profile model.onnx {NPU} --html page.html")
    text = Page("page.html").text
    assert all(words in text for words in ("core 0 matrix", "accumulator buffer", "modelled cycles"))
