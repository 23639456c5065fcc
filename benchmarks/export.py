"""Exports the PyTorch half of the model set. `models.py` runs this in an environment of its own."""

import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers


class Selected(torch.nn.Module):
    """A transformers model reduced to positional tensors in and tensors out."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model.eval(), call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def export(module: torch.nn.Module, inputs: dict[str, torch.Tensor], path: Path, **options: Any) -> None:
    torch.onnx.export(
        module.eval(), tuple(inputs.values()), path, input_names=list(inputs), external_data=False, **options
    )


def classifier(model: torch.nn.Module, path: Path) -> None:
    export(
        Selected(model, lambda model, pixels: model(pixels).logits),
        {"pixel_values": torch.randn(2, 3, 224, 224)},
        path,
        dynamic_shapes=(({0: "batch"},),),
    )


def pretrained_classifier(name: str) -> Callable[[Path], None]:
    return lambda path: classifier(transformers.AutoModelForImageClassification.from_pretrained(name), path)


def distilgpt2(path: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    export(
        Selected(model, lambda model, ids: model(ids, use_cache=False).logits),
        {"input_ids": torch.randint(1000, (2, 64))},
        path,
        dynamic_shapes=(({0: "batch"},),),
    )


def whisper_encoder(path: Path) -> None:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(
        Selected(model, lambda model, features: model(features).last_hidden_state),
        {"input_features": torch.randn(2, 80, 3000)},
        path,
        dynamic_shapes=(({0: "batch"},),),
    )


def decoder_step(name: str) -> Callable[[Path], None]:
    """A language model that takes and returns its key-value cache."""

    def step(model: Any, ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = model(ids, past_key_values=cache, use_cache=True)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    def build(path: Path) -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = config.hidden_size // config.num_attention_heads
        parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
        past = {f"past.{part}": torch.randn(1, heads, 5, width) for part in parts}
        tokens, earlier = torch.export.Dim("tokens", max=512), torch.export.Dim("earlier", max=511)
        export(
            Selected(model, step),
            {"input_ids": torch.randint(1000, (1, 3)), **past},
            path,
            output_names=["logits", *(f"present.{part}" for part in parts)],
            dynamic_shapes=(({1: tokens}, *({2: earlier} for _ in parts)),),
        )

    return build


def mobilenet(path: Path) -> None:
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(tf_padding=False))
    classifier(with_live_weights(model), path)


def efficientnet(path: Path) -> None:
    config = transformers.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280)
    config.pooling_type, config.image_size = "mean", 224
    model = with_live_weights(transformers.EfficientNetModel(config))
    export(
        Selected(model, lambda model, pixels: model(pixels).last_hidden_state.mean((2, 3))),
        {"pixel_values": torch.randn(1, 3, 224, 224)},
        path,
    )


def with_live_weights(model: torch.nn.Module) -> torch.nn.Module:
    """Random weights under which activations neither vanish nor explode, so that errors mean something."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, a=0.5)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(layer.weight)
            torch.nn.init.normal_(layer.bias, std=0.1)
    return model


class UNet(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [(3, 32), (32, 64), (64, 128), (128 + 64, 64), (32 + 32, 32)]
        self.blocks = torch.nn.ModuleList(
            torch.nn.Sequential(
                torch.nn.Conv2d(before, after, 3, padding=1),
                torch.nn.LeakyReLU(0.1),
                torch.nn.Conv2d(after, after, 3, padding=1),
                torch.nn.LeakyReLU(0.1),
            )
            for before, after in widths
        )
        self.up, self.head = torch.nn.ConvTranspose2d(64, 32, 2, 2), torch.nn.Conv2d(32, 2, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        full = self.blocks[0](image)
        half = self.blocks[1](torch.max_pool2d(full, 2))
        quarter = self.blocks[2](torch.max_pool2d(half, 2))
        half = self.blocks[3](torch.cat([torch.nn.functional.interpolate(quarter, scale_factor=2.0), half], 1))
        return self.head(self.blocks[4](torch.cat([self.up(half), full], 1)))


class ChannelsLast(torch.nn.Module):
    """As converted from TensorFlow: each layer takes and returns channels last, and pads explicitly."""

    def __init__(self) -> None:
        super().__init__()
        widths = [3, 24, 48, 48, 96, 96, 192]
        self.layers = torch.nn.ModuleList(
            torch.nn.Conv2d(before, after, 3, 1 if before == after else 2) for before, after in pairwise(widths)
        )
        self.head = torch.nn.Linear(widths[-1], 100)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            padded = torch.nn.functional.pad(image, (0, 0, 1, 1, 1, 1))
            result = layer(padded.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).clamp(0, 6)
            image = result + image if result.shape == image.shape else result
        return self.head(image.mean((1, 2)))


def channels_last(path: Path) -> None:
    export(with_live_weights(ChannelsLast()), {"image": torch.randn(1, 128, 128, 3)}, path)


def audio(path: Path) -> None:
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(num_hidden_layers=1)).feature_extractor
    export(model, {"samples": torch.randn(1, 32000)}, path)


def lstm(path: Path) -> None:
    model = Selected(torch.nn.LSTM(128, 256, num_layers=2), lambda model, steps: model(steps)[0])
    export(model, {"steps": torch.randn(100, 1, 128)}, path)


def tiny(path: Path) -> None:
    layers = torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4), torch.nn.Softmax(-1)
    export(torch.nn.Sequential(*layers), {"features": torch.randn(1, 16)}, path)


EXPORTERS: dict[str, Callable[[Path], None]] = {
    "resnet50": pretrained_classifier("microsoft/resnet-50"),
    "vit": pretrained_classifier("google/vit-base-patch16-224"),
    "distilgpt2": distilgpt2,
    "whisper": whisper_encoder,
    "gpt2_step": decoder_step("openai-community/gpt2"),
    "smollm_step": decoder_step("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "mobilenet": mobilenet,
    "efficientnet": efficientnet,
    "unet": lambda path: export(with_live_weights(UNet()), {"image": torch.randn(1, 3, 128, 128)}, path),
    "audio": audio,
    "lstm": lstm,
    "channels_last": channels_last,
    "tiny": tiny,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    target = Path(sys.argv[1])
    unfinished = target.with_suffix(".partial")
    EXPORTERS[target.stem](unfinished)
    unfinished.replace(target)
