"""Names what photographs show, with ResNet-50.

pip install '.[hub]' pillow torch transformers onnxscript
python benchmarks/export.py resnet50.onnx
python examples/image_classification.py resnet50.onnx photo.jpg
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import opdock
from opdock import ops

SIDE, SIDE_BEFORE_CROPPING = 224, 256
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def pixels(path: Path) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    square = ImageOps.fit(image, (SIDE_BEFORE_CROPPING, SIDE_BEFORE_CROPPING))
    middle = ImageOps.crop(square, (SIDE_BEFORE_CROPPING - SIDE) // 2)
    return ((np.asarray(middle, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an ImageNet classifier, as an .onnx or .opdock file")
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--backend")
    parser.add_argument("--precision", choices=["exact", "fast"])
    arguments = parser.parse_args()

    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]
    model = opdock.load(arguments.model, backend=arguments.backend, precision=arguments.precision)
    for path in arguments.images:
        (logits,) = model.run({model.inputs[0].name: pixels(path)[None]}).values()
        chances = ops.softmax(opdock.tensor(logits[0], backend="cpu")).numpy()
        print(path)
        for index in np.argsort(-chances)[:3]:
            print(f"  {chances[index]:6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
