"""Times opdock's cpu backend beside ONNX Runtime and OpenVINO, and prints Markdown tables."""

import argparse
import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import models
import opdock
from models import Feeds
from peers import Run, onnx_runtime, open_vino
from timing import interleave, relative_error, speedup

Row = tuple[object, ...]


def ours(file: Path, threads: int, precision: str = "exact") -> Run:
    model = opdock.load(file, backend="cpu", precision=precision, threads=threads)
    return lambda feeds: list(model.run(feeds).values())


def milliseconds(samples: np.ndarray) -> str:
    return f"{np.median(samples) * 1e3:.4g}"


def race(runs: dict[str, Run], feeds: Feeds, options: argparse.Namespace) -> dict[str, np.ndarray]:
    return interleave({name: partial(run, feeds) for name, run in runs.items()}, options.rounds)


def float_models(options: argparse.Namespace, names: Iterable[str] = models.HEADLINE) -> Iterator[Row]:
    yield (
        *("Model", "ORT ms", "OpenVINO ms", "exact ms", "exact", "error", "fast ms", "fast", "error"),
        *("OpenVINO bf16 ms", "error"),
    )
    ratios = []
    for name in options.models or names:
        file, feeds, threads = models.path(name), models.feeds(name, options.batch), options.threads
        runs = {
            "ort": onnx_runtime(file, threads),
            "openvino": open_vino(file, threads, feeds),
            "exact": ours(file, threads),
            "fast": ours(file, threads, "fast"),
            "bf16": open_vino(file, threads, feeds, "bf16"),
        }
        expected = runs["ort"](feeds)[0]
        error = {mode: f"{relative_error(run(feeds)[0], expected):.0e}" for mode, run in runs.items()}
        times = race(runs, feeds, options)
        ms = {mode: milliseconds(samples) for mode, samples in times.items()}
        exact, fast = (speedup(times[mode], times["ort"], times["openvino"]) for mode in ("exact", "fast"))
        ratios.append((exact.median, fast.median))
        yield (
            *(name, ms["ort"], ms["openvino"], ms["exact"], exact, error["exact"], ms["fast"], fast, error["fast"]),
            *(ms["bf16"], error["bf16"]),
        )
    exact_mean, fast_mean = (f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    yield "geometric mean", "", "", "", exact_mean, "", "", fast_mean, "", "", ""


def quantized(options: argparse.Namespace) -> Iterator[Row]:
    """Quantised models amplify rounding, so errors are mean distances from the float model over several inputs."""
    yield "Model", "ORT ms", "OpenVINO ms", "opdock ms", "against ORT", "against the faster", "ORT error", "our error"
    for name in options.models or models.QUANTIZED:
        file, feeds, threads = models.path(name), models.feeds(name, options.batch), options.threads
        runs = {
            "ort": onnx_runtime(file, threads),
            "vino": open_vino(file, threads, feeds),
            "ours": ours(file, threads),
        }
        original = onnx_runtime(models.path(name.partition("_")[0]), threads)
        cases = [(case, original(case)[0]) for case in (models.feeds(name, seed=100 + n) for n in range(12))]
        errors = [np.mean([relative_error(runs[who](case)[0], y) for case, y in cases]) for who in ("ort", "ours")]
        times = race(runs, feeds, options)
        ratios = speedup(times["ours"], times["ort"]), speedup(times["ours"], times["ort"], times["vino"])
        yield name, *map(milliseconds, times.values()), *ratios, *(f"{error:.3f}" for error in errors)


def new_lengths(options: argparse.Namespace) -> Iterator[Row]:
    """Every round loads afresh, so that each length is seen for the first time."""
    file, rng = models.path("minilm"), np.random.default_rng(0)
    cases = [models.sentences(rng, 1, length) for length in rng.permutation(range(8, 128))]

    def total(load: Callable[[Path, int], Run]) -> float:
        run = load(file, options.threads)
        time.sleep(0.2)
        start = time.perf_counter()
        for case in cases:
            run(case)
        return time.perf_counter() - start

    peer, own = np.array([(total(onnx_runtime), total(ours)) for _ in range(options.rounds)]).T
    yield "Case", "ORT ms", "opdock ms", "ratio"
    yield f"MiniLM on {len(cases)} new lengths", milliseconds(peer), milliseconds(own), speedup(own, peer)


def decoding(options: argparse.Namespace, tokens: int = 48) -> Iterator[Row]:
    file = models.path("gpt2_step")
    names = [f"past.{layer}.{part}" for layer in range(12) for part in ("key", "value")]

    def generate(run: Run) -> list[int]:
        ids, past = [464, 2068, 7586], [np.zeros((1, 12, 0, 64), np.float32)] * len(names)
        for step in range(tokens):
            fresh = np.array([ids[-1:] if step else ids])
            logits, *past = run({"input_ids": fresh, **dict(zip(names, past, strict=True))})
            ids.append(int(logits[0, -1].argmax()))
        return ids

    runs = {"ort": onnx_runtime(file, options.threads)}
    runs |= {mode: ours(file, options.threads, mode) for mode in ("exact", "fast")}
    texts = {name: generate(run) for name, run in runs.items()}
    times = interleave({name: partial(generate, run) for name, run in runs.items()}, options.rounds)
    yield "GPT-2 decoding", "ORT ms a token", "opdock ms a token", "ratio", "same tokens"
    for mode in ("exact", "fast"):
        each = (milliseconds(times[name] / tokens) for name in ("ort", mode))
        yield mode, *each, speedup(times[mode], times["ort"]), texts[mode] == texts["ort"]


def loading(options: argparse.Namespace) -> Iterator[Row]:
    yield "Model", "OpenVINO load ms", "opdock load ms", "ratio", "file MiB", "arena MiB", "resident MiB"
    for name in options.models or models.HEADLINE:
        file, feeds = models.path(name), models.feeds(name)
        loaders = {
            "vino": partial(open_vino, file, options.threads, feeds),
            "ours": partial(ours, file, options.threads),
        }
        times = interleave(loaders, options.rounds)
        command = [sys.executable, Path(__file__).with_name("memory.py"), name]
        memory = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
        yield name, *map(milliseconds, times.values()), speedup(times["ours"], times["vino"]), *memory


SUITES: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    "headline": float_models,
    "kinds": partial(float_models, names=models.OTHER_KINDS),
    "quantized": quantized,
    "lengths": new_lengths,
    "decoding": decoding,
    "loading": loading,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; the default is all")
    parser.add_argument("--models", nargs="+", help="only these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)!r}")
    for suite in options.suites or SUITES:
        rows = SUITES[suite](options)
        header = next(rows)
        print()
        for row in itertools.chain([header, ["---"] * len(header)], rows):
            print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
