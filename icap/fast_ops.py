"""Faster forms of plain operations: a copy to the device, attention, a cast and a linear layer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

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


@contextmanager
def held_in(dtype: torch.dtype, weights: Iterable[Tensor]) -> Iterator[None]:
    """Hold frozen weights in 16 bits for a while, as autocast would cast them at every use.

    Afterwards they have their 32 bits again, unless they were changed meanwhile.
    """
    originals = {w: w.data for w in weights if w.dtype == torch.float32 != dtype}
    for weight in originals:
        weight.data = weight.data.to(dtype)
    try:
        yield
    finally:
        for weight, original in originals.items():
            weight.data = original if weight.equal(original.to(dtype)) else weight.data.float()


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute x W' + b with the fastest kernel.

    On the CPU, oneDNN is faster for a few tokens and a large W, as in decoding. It is slower for
    W's gradient, so a W that is being trained takes the default kernel.
    """
    if torch.compiler.is_compiling() or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    trained = weight.requires_grad and torch.is_grad_enabled()
    few_rows = weight.numel() > ONEDNN_WEIGHTS_PER_ROW * len(x)
    if few_rows and not trained and x.dtype == torch.float32:
        return F.linear(x.to_mkldnn(), weight, bias).to_dense()
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
