"""The model set: where each file comes from, and what it is fed. Files are built once, outside the repository."""

import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

Feeds = dict[str, np.ndarray]

CACHE = platformdirs.user_cache_path("opdock-benchmarks")
HEADLINE = ("minilm", "resnet50", "vit", "distilgpt2", "whisper")
OTHER_KINDS = ("mobilenet", "efficientnet", "unet", "audio", "lstm", "channels_last", "tiny")
QUANTIZED = ("minilm_int8", "resnet50_qdq")

_EXPORT_NEEDS = ("torch==2.13.0", "transformers", "onnx", "onnxscript")
_ON_THE_HUB = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}


def path(name: str) -> Path:
    """The model's file, fetched or built if need be."""
    if name in _ON_THE_HUB:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", _ON_THE_HUB[name]))
    file = CACHE / f"{name}.onnx"
    if not file.exists():
        print(f"building {file}", file=sys.stderr)
        (_quantize_resnet if name == "resnet50_qdq" else _export)(file)
    return file


def _export(file: Path) -> None:
    environment = CACHE / "export-env"
    python = environment / "bin" / "python"
    if not python.exists():
        venv.create(environment, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *_EXPORT_NEEDS], check=True)
    subprocess.run([python, Path(__file__).with_name("export.py"), file], check=True, stdout=sys.stderr)


def _quantize_resnet(file: Path) -> None:
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        remaining = (feeds("resnet50", seed=seed) for seed in range(8))

        def get_next(self) -> Feeds | None:
            return next(self.remaining, None)

    unfinished = file.with_suffix(".partial")
    quantization.quantize_static(
        path("resnet50"), unfinished, Samples(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    unfinished.replace(file)


def sentences(rng: np.random.Generator, batch: int, length: int = 128) -> Feeds:
    ids = rng.integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _noise(name: str, *shape: int) -> Callable[[np.random.Generator, int], Feeds]:
    return lambda rng, batch: {name: rng.standard_normal((batch, *shape), np.float32)}


_FEEDS: dict[str, Callable[[np.random.Generator, int], Feeds]] = {
    **dict.fromkeys(_ON_THE_HUB, sentences),
    **dict.fromkeys(
        ("resnet50", "resnet50_qdq", "vit", "mobilenet", "efficientnet"), _noise("pixel_values", 3, 224, 224)
    ),
    "distilgpt2": lambda rng, batch: {"input_ids": rng.integers(20000, size=(batch, 64))},
    "whisper": _noise("input_features", 80, 3000),
    "unet": _noise("image", 3, 128, 128),
    "audio": _noise("samples", 32000),
    "lstm": lambda rng, batch: {"steps": rng.standard_normal((100, batch, 128), np.float32)},
    "channels_last": _noise("image", 128, 128, 3),
    "tiny": _noise("features", 16),
}


def feeds(name: str, batch: int = 1, seed: int = 0) -> Feeds:
    return _FEEDS[name](np.random.default_rng(seed), batch)
