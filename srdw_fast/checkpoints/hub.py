"""Fetches a model from the Hugging Face hub."""

import re
from pathlib import Path

from srdw_fast.checkpoints.kinds import FOREIGN, SUFFIXES
from srdw_fast.errors import InputError, first_line

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_id(text: str) -> bool:
    """Like `owner/name`, and not like a mistyped path."""
    return bool(_ID.fullmatch(text)) and Path(text).suffix not in SUFFIXES and not Path(text).parent.exists()


def fetch(hub_id: str) -> Path:
    """The model's folder in the hub's cache, with PyTorch pickles only if it has no safetensors."""
    from huggingface_hub import snapshot_download

    foreign = [f"*{suffix}" for suffix in FOREIGN] + ["onnx/*", "openvino/*", "coreml/*"]
    pickles = ["pytorch_model*", "diffusion_pytorch_model*.bin*"]
    try:
        folder = Path(snapshot_download(hub_id, ignore_patterns=foreign + pickles))
        if not any(folder.rglob("*.safetensors")):
            folder = Path(snapshot_download(hub_id, ignore_patterns=foreign))
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        reason = first_line(error, limit=None)
        raise InputError(
            f"{hub_id} is no file or folder, and the hub did not give a model of that name: {reason}"
        ) from None
    return folder
