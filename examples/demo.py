"""What `make demo` runs: MiniLM embeds a few sentences on each usable backend."""

import time

import numpy as np
from sentence_search import MODEL, embed, load_tokenizer

import opdock

SENTENCES = (
    "A cat is asleep on the sofa.",
    "The kitten naps on the couch.",
    "Shares fell sharply on Monday.",
    "The stock market had a bad day.",
)
# The NPU has no float32 and leaves token lookups to the cpu.
SETTINGS = {"cpu": [("cpu", "exact"), ("cpu", "fast")], "emulated_npu": [("emulated_npu,cpu", "fast")]}
SECONDS_OF_TIMING = 0.5


def print_similarities(vectors: np.ndarray) -> None:
    print(f"\n{'Cosine similarity':<36}" + "".join(f"{n + 1:>6}" for n in range(len(SENTENCES))))
    for n, (sentence, row) in enumerate(zip(SENTENCES, vectors @ vectors.T, strict=True)):
        print(f"{n + 1}. {sentence:<33}" + "".join(f"{value:6.2f}" for value in row))
    print(f"\n{'backend':<20}{'precision':<10}{'first result':>13}{'each later':>13}{'differs from the first by':>28}")


def main() -> None:
    print(f"Loading {MODEL}. The first run on a machine also downloads it (90 MB) and compiles kernels.", flush=True)
    tokenizer, first, remarks = load_tokenizer(), None, []
    for info in opdock.backends():
        if info.problem:
            remarks.append(f"{info.name} is not usable here: {info.problem}")
            continue
        for backend, precision in SETTINGS.get(info.name, [(info.name, "exact")]):
            began = time.perf_counter()
            try:
                model = opdock.load(MODEL, backend=backend, precision=precision)
                vectors = embed(model, tokenizer, SENTENCES)
            except opdock.UnsupportedError as error:
                remarks.append(f"{backend} does not run this model: {error}")
                continue
            marks = [time.perf_counter()]
            while marks[-1] - marks[0] < SECONDS_OF_TIMING:
                embed(model, tokenizer, SENTENCES)
                marks.append(time.perf_counter())
            if first is None:
                print_similarities(first := vectors)
            error = np.linalg.norm(vectors - first) / np.linalg.norm(first)
            times = f"{marks[0] - began:11.1f} s{np.median(np.diff(marks)) * 1e3:10.1f} ms"
            print(f"{backend:<20}{precision:<10}{times}{error:28.1e}", flush=True)
    print("\nThe NPU's time is that of simulating it: `opdock profile` gives its modelled cycles.", *remarks, sep="\n")


if __name__ == "__main__":
    main()
