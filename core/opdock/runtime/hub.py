"""Files on the Hugging Face Hub."""

from pathlib import Path

from opdock.errors import ModelError

HUB = "hf://"


def download(address: str) -> Path:
    """The cached copy of `hf://owner/repo/file`, or of `hf://owner/repo@revision/file`."""
    parts = address.removeprefix(HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{address!r} is not of the form {HUB}owner/repo/file.onnx")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ModelError(f"loading {address} needs huggingface_hub: pip install 'opdock[hub]'") from error
    repository, _, revision = parts[1].partition("@")
    try:
        return Path(hf_hub_download(f"{parts[0]}/{repository}", parts[2], revision=revision or None))
    except Exception as error:  # the client lets its HTTP library's errors through
        raise ModelError(f"cannot download {address}: {error}") from error
