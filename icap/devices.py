"""Where the work runs: the device, the precision, other processes, and the faster kernels."""

import ctypes
import os
import platform
import random
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from icap.errors import TORCHRUN, Item, UserError, warn

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_UNUSABLE_GPU = f"torch {torch.__version__} cannot use this machine's GPU: see TORCH in the README."
ONEDNN_WEIGHTS_PER_ROW = 12_000 if torch.backends.mkldnn.is_available() else torch.inf


def seed_everything(*key: object) -> None:
    """Seed from a key such as (seed, name, step), so that a checkpoint needs no random state."""
    random.seed(str(key))
    torch.manual_seed(random.getrandbits(63))


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """Undo any seeding afterwards, so that the caller's own random numbers do not repeat."""
    state = random.getstate()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    random.setstate(state)


def dtype_name(dtype: str | torch.dtype) -> str:
    """Return "float32" for that, for "fp32" or for `torch.float32`. Likewise for the other two."""
    name = str(dtype).lower().removeprefix("torch.")
    if name not in (*_DTYPES, *_DTYPES.values()):
        raise UserError(f"the dtype {dtype} is none of: {', '.join(_DTYPES)}")
    return _DTYPES.get(name, name)


def chunks(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[i : i + size]) for i in range(0, len(items), size)]


@dataclass
class Machine:
    """A device and its precision, and this process's place among several."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    micro_batch: int = 64
    compile: bool = False
    rank: int = 0
    processes: int = 1

    def __post_init__(self) -> None:
        if self.device.type == "cuda":  # cuDNN would plan anew for every batch's shape.
            torch.backends.cuda.enable_cudnn_sdp(False)

    @staticmethod
    def on(device_name: str | None = None, dtype: str | None = None, **options: Any) -> "Machine":
        """Pick a machine. The default is CUDA in 16 bits, or else MPS or the CPU in float32."""
        device = _pick_device(device_name)
        if dtype is None and device.type == "cuda":
            dtype = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        return Machine(device, getattr(torch, dtype_name(dtype or "fp32")), **options)

    def progress(self, label: str, total: int, done: int = 0) -> tqdm:
        options: dict[str, Any] = {"desc": label, "total": total, "initial": done, "leave": False}
        if not label or self.rank:  # Otherwise TQDM_DISABLE decides.
            options["disable"] = True
        if not sys.stderr.isatty():  # A log file gets a line now and then.
            line = "{desc}: step {n} of {total}{postfix}, {remaining} left\n"
            options |= {"bar_format": line, "delay": 10, "mininterval": 10, "miniters": 1}
        return tqdm(**options)

    def write(self, action: Callable[..., object], *arguments: object) -> None:
        """Let one process write while the others wait, so that all of them see the same files."""
        self.greatest(0)
        if self.rank == 0:
            action(*arguments)
        self.greatest(0)

    def forget_shapes(self) -> None:
        """Free the graph that MPS keeps for each shape, as packed batches seldom repeat one."""
        if self.device.type == "mps":
            torch.mps.empty_cache()

    def pieces(self, batch: list[Item], model: nn.Module) -> Iterator[tuple[list[Item], int]]:
        """Yield this process's micro-batches, each with its loss's weight. Alone, that is 1."""
        # The gradients are averaged, so the loss is weighted by the number of processes. One that
        # gets no share of the batch must still join in, so it takes an item with weight zero.
        mine = batch[self.rank :: self.processes]
        weight = self.processes if mine else 0
        *earlier, last = chunks(mine or batch[:1], self.micro_batch)
        # The processes exchange their gradients only once, after the last piece.
        with model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext():
            for piece in earlier:
                yield piece, weight
        yield last, weight

    def mean(self, value: Tensor) -> float:
        """Average a value over the processes. The CPU waits for the device here."""
        total = value.clone()
        if self.processes > 1:
            dist.all_reduce(total)
        return total.item() / self.processes

    def greatest(self, number: int) -> int:
        """Return the greatest of the processes' numbers, without waiting for any device."""
        shared = torch.tensor(number)
        if self.processes > 1:
            dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    def map(
        self, work: Callable[[list[Item]], Iterable[Any]], items: Sequence[Item], label: str = ""
    ) -> list[Any]:
        """Run `work` on batches of the items, with no gradient. Return the results in order.

        The processes divide the items among them, and each process gets all of the results.
        """
        # Items of similar length share a batch, so they pad less and finish decoding together.
        order = sorted(range(len(items)), key=lambda i: -len(str(items[i])))
        mine = chunks(order[self.rank :: self.processes], self.micro_batch)
        results: dict[int, Any] = {}
        # Decoding meets new shapes all the time, so it is never compiled.
        eager: Any = torch.compiler.set_stance("force_eager") if self.compile else nullcontext()
        mixed = self.dtype != torch.float32
        autocast = torch.autocast(self.device.type, self.dtype) if mixed else nullcontext()
        with torch.no_grad(), autocast, eager, self.progress(label, len(mine)) as bar:
            for batch in mine:
                results.update(zip(batch, work([items[i] for i in batch]), strict=True))
                bar.update()
                self.forget_shapes()
        shares = [results] * self.processes
        if self.processes > 1:
            dist.all_gather_object(shares, results)
        results = {i: result for share in shares for i, result in share.items()}
        return [results[i] for i in range(len(items))]


CPU = Machine(torch.device("cpu"))


def _pick_device(name: str | None) -> torch.device:
    has_mps = torch.backends.mps.is_available() and not TORCHRUN
    available = {"cuda": torch.cuda.is_available(), "mps": has_mps, "cpu": True}
    choices = list(filter(available.get, available))
    kind, _, index = str(name or choices[0]).lower().partition(":")
    if kind not in choices or (index and not index.isdigit()):
        raise UserError(f"--device {name} is not one of: {', '.join(choices)}")
    if kind != "cuda":
        return torch.device(kind)
    number = int(TORCHRUN.get("LOCAL_RANK", index or 0))
    try:
        torch.cuda.set_device(number)
        torch.ones(1, device="cuda").item()  # This fails if torch has no kernels for the card.
    except RuntimeError as error:
        raise UserError(f"{_UNUSABLE_GPU} Or pass --device cpu. It says: {error}") from None
    return torch.device("cuda", number)


def device_for(preset: str, name: str | None) -> str:
    """Choose the device, unless it is named. MPS is too slow for the tiny models."""
    if not name and shutil.which("nvidia-smi") and not torch.cuda.is_available():
        warn(f"{_UNUSABLE_GPU} Going on with the CPU; --device cpu silences this.")
    kind = name or _pick_device(None).type
    return "cpu" if not name and (kind, preset) == ("mps", "tiny") else kind


def dtype_for(device: str, earlier: dict[str, str], pretrained: bool = False) -> str | None:
    """Choose the dtype's name, or None for the device's default.

    `earlier` has the dtype that a run last used on each kind of device. The run keeps it, unless
    this GPU would only emulate it. New pretrained models use a CPU's bf16 instructions.
    """
    default = Machine.on(device)
    kind = default.device.type
    if earlier:
        lacks_bf16 = default.dtype == torch.float16
        return None if lacks_bf16 and earlier.get(kind) == "bfloat16" else earlier.get(kind)
    fast = pretrained and kind == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if fast else None


@contextmanager
def start(device: str | None, dtype: str | None, **options: Any) -> Iterator[Machine]:
    """Set up a command's machine and, under torchrun, join the other processes."""
    processes = int(TORCHRUN.get("WORLD_SIZE", 1))
    rank = int(TORCHRUN.get("RANK", 0))
    machine = Machine.on(device, dtype, rank=rank, processes=processes, **options)
    if machine.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # This stops glibc from returning large blocks to the system, to fetch them at each step.
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
    # oneDNN would keep 1,024 kernels, but packed batches seldom repeat a shape.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "24")
    if processes > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if machine.device.type == "cuda" else "gloo")
    yield machine
    if processes > 1:
        dist.barrier()  # A process that exits right after an exchange of tensors can abort.
        dist.destroy_process_group()


# Faster forms of plain operations: a copy to the device, attention, a cast and a linear layer.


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
