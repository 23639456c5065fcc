"""Greedy decoding with a key-value cache. It needs the model that `benchmarks/models.py` exports as smollm_step."""

import numpy as np
import platformdirs
import pytest

import opdock

from .nets import F32, ints, session

EXPORTED = platformdirs.user_cache_path("opdock-benchmarks") / "smollm_step.onnx"
PROMPT = ints([1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198])


def generate(run, specs, count):
    cache = [np.zeros((1, spec.shape[1], 0, spec.shape[3]), F32) for spec in specs[1:]]
    ids, tokens = PROMPT, []
    for _ in range(count):
        logits, *cache = run(dict(zip((spec.name for spec in specs), [ids, *cache], strict=True)))
        ids = logits[:, -1:].argmax(-1)
        tokens.append(ids.item())
    return tokens


@pytest.mark.skipif(not EXPORTED.exists(), reason="SmolLM2-135M-Instruct has not been exported")
def test_smollm_generates_the_tokens_of_onnxruntime():
    model, oracle = opdock.load(EXPORTED), session(str(EXPORTED))
    specs = list(model.inputs)
    ours = generate(lambda feeds: model.run(feeds).values(), specs, 32)
    assert ours == generate(lambda feeds: oracle.run(None, feeds), specs, 32)
    assert len(set(ours)) > 8
    assert len(model.runner.plans) <= 3
