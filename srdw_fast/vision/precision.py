"""Mixed precision wherever the hardware has it."""

import torch


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where it runs natively, else float32. Emulated bfloat16 is far slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    # A CUDA graph cannot hold autocast's cache of converted weights.
    enabled = fast_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)
