"""Finds the lines of a text file that are closest in meaning to a question, with MiniLM.

pip install '.[hub]' 'tokenizers>=1'
python examples/sentence_search.py "How do I find a wrong layer?" README.md
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Padding, Tokenizer, Truncation

import opdock

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODEL = f"hf://{REPOSITORY}/onnx/model.onnx"
MAX_TOKENS = 256
BATCH = 32


def load_tokenizer() -> CompiledTokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = Padding(), Truncation(max_length=MAX_TOKENS)
    return tokenizer.compile()


def embed(model: opdock.Model, tokenizer: CompiledTokenizer, sentences: Sequence[str]) -> np.ndarray:
    """A unit vector for each sentence: the mean over its tokens."""
    encoded = tokenizer.encode_batch(list(sentences))
    ids, mask = np.array([item.ids for item in encoded]), np.array([item.attention_mask for item in encoded])
    outputs = model.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (outputs["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question")
    parser.add_argument("file", type=Path)
    parser.add_argument("--backend")
    arguments = parser.parse_args()

    model, tokenizer = opdock.load(MODEL, backend=arguments.backend), load_tokenizer()
    # Sorting by length keeps padding short. Each batch has a new shape, which costs opdock only arithmetic.
    lines = sorted(filter(None, map(str.strip, arguments.file.read_text("utf-8-sig").splitlines())), key=len)
    question = embed(model, tokenizer, [arguments.question])[0]
    scores = [
        score
        for at in range(0, len(lines), BATCH)
        for score in embed(model, tokenizer, lines[at : at + BATCH]) @ question
    ]
    for score, line in sorted(zip(scores, lines, strict=True), reverse=True)[:3]:
        print(f"{score:.2f}  {line}")


if __name__ == "__main__":
    main()
