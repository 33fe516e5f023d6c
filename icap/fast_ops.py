"""Faster forms of three plain operations: a copy to the device, attention and a linear layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ONEDNN_WEIGHTS_PER_ROW = 12_000 if torch.backends.mkldnn.is_available() else torch.inf


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. From pinned memory, the CPU need not wait for the GPU."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def fused_is_faster(queries: Tensor) -> bool:
    """Tell whether to use PyTorch's fused attention in place of the formula.

    It is slower in bf16 on the CPU. On MPS it refuses dropout without a gradient, and is reported
    to be wrong for the shapes of decoding.
    """
    return not (queries.is_mps or (queries.is_cpu and queries.dtype == torch.bfloat16))


def _cast_once(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Keep a 16-bit copy of a frozen weight, which autocast would otherwise cast at every use."""
    if weight.requires_grad or torch.is_inference_mode_enabled():
        return weight
    kept = vars(weight)
    state = (dtype, weight.device, weight._version)
    if "_cast" not in kept or kept["_cast"][0] != state:
        kept["_cast"] = state, weight.to(dtype, copy=True)
    return kept["_cast"][1]


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute x W' + b with the fastest kernel.

    On the CPU, oneDNN is faster for a few tokens and a large W, as in decoding. It is slower for
    W's gradient, so a W that is being trained takes the default kernel.
    """
    if torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    # A fused optimiser changes a weight without raising its version, so a copy would go stale.
    for tensor in (weight, bias):
        if tensor.requires_grad:
            vars(tensor).pop("_cast", None)
    kind = x.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        return F.linear(x, _cast_once(weight, dtype), _cast_once(bias, dtype))
    trained = weight.requires_grad and torch.is_grad_enabled()
    few_rows = x.is_cpu and weight.numel() > ONEDNN_WEIGHTS_PER_ROW * len(x)
    if few_rows and not trained and x.dtype == torch.float32:
        return F.linear(x.to_mkldnn(), weight, bias).to_dense()
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
