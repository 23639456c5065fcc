import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import opdock
from opdock_cpu.kernels import products
from opdock_cpu.native import linker
from spelled import RNG, error, kernels


@pytest.mark.parametrize(("precision", "bound"), [("exact", 1e-4), ("fast", 3e-3)])
def test_any_padded_batch_runs_on_the_first_plan(precision, bound, monkeypatch):
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model, peer = opdock.load(file, backend="cpu", precision=precision), onnxruntime.InferenceSession(file)
    assert "NumPy definition" not in kernels(model)
    assert kernels(model).count("FlashAttention") == 6
    for batch, length in [(1, 128), (1, 1), (3, 17), (2, 200), (33, 5)]:
        mask = (np.arange(length) <= RNG.integers(length, size=(batch, 1))).astype(np.int64)
        feeds = {"input_ids": RNG.integers(30_000, size=mask.shape) * mask, "attention_mask": mask}
        feeds["token_type_ids"] = np.zeros_like(mask)
        assert error(model.run(feeds)["last_hidden_state"], peer.run(None, feeds)[0]) < bound
        monkeypatch.setattr(linker, "link", None)
        monkeypatch.setattr(products, "pack", None)
    assert len(model.runner.plans) == 1
