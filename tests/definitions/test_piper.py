"""A text-to-speech voice: scatters, running sums, random draws and ConvTranspose, on data-dependent shapes."""

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import opdock
from definitions.oracle import onnx_runtime


def test_a_voice_without_noise_matches_onnx_runtime():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    model = opdock.load(path, backend="cpu", onnx_reference=False)
    for length in (21, 30):
        phonemes = np.random.default_rng(length).integers(3, 100, (1, length))
        feeds = {"input": phonemes, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}
        (expected,), actual = onnx_runtime(onnx.load(path), feeds), model.run(feeds)["output"]
        assert actual.shape == expected.shape
        assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)
