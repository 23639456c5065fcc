"""Answers a question with SmolLM2, one token at a time, with a key-value cache.

pip install '.[hub]' 'tokenizers>=1' torch transformers onnxscript
python benchmarks/export.py smollm_step.onnx
python examples/text_generation.py smollm_step.onnx "Why is the sky blue?"
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opdock

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"


def generate(model: opdock.Model, prompt: Sequence[int], end: int) -> Iterator[int]:
    """Greedy decoding. The cache grows with every token, and one plan serves all of its lengths."""
    past = {
        spec.name: np.zeros([size if isinstance(size, int) else 0 for size in spec.shape], spec.dtype)
        for spec in model.inputs[1:]
    }
    tokens = list(prompt)
    while True:
        logits, *present = model.run({"input_ids": [tokens], **past}).values()
        past, tokens = dict(zip(past, present, strict=True)), [int(logits[0, -1].argmax())]
        if tokens == [end]:
            return
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the exported decoder step, as an .onnx or .opdock file")
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=60, help="the longest answer")
    parser.add_argument("--backend")
    parser.add_argument("--precision", choices=["exact", "fast"])
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    model = opdock.load(arguments.model, backend=arguments.backend, precision=arguments.precision)
    prompt = tokenizer.encode(CHAT.format(arguments.question)).ids
    stream, marks = tokenizer.decode_stream(), []
    for token in islice(generate(model, prompt, tokenizer.token_to_id(END)), arguments.tokens):
        marks.append(time.perf_counter())
        print(stream.step(token) or "", end="", flush=True)
    print()
    if len(marks) > 1:
        print(f"{1 / np.median(np.diff(marks)):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
