"""Where the work runs: the device, the precision and, under torchrun, the other processes."""

import ctypes
import os
import platform
import random
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from data import chunks
from errors import UserError, tell, warn
from model import Layer

Item = TypeVar("Item")
Result = TypeVar("Result")
_UNUSABLE_GPU = (
    f"torch {torch.__version__} cannot use this machine's GPU. Install a build that fits the card "
    "and its driver: see TORCH in the README."
)


def seed_everything(*key: object) -> None:
    """Seed from a key such as (seed, name, step), so that a checkpoint needs no random state."""
    random.seed(str(key))
    torch.manual_seed(random.getrandbits(63))


def compile_layers(method: nn.Module) -> None:
    """Compile each layer for any batch shape. The layers share graphs, and keep their names."""
    torch.compiler.reset()
    for layer in method.modules():
        if isinstance(layer, Layer):
            layer.compile(dynamic=True)


class _PlainLines(tqdm):
    """A progress bar for a log file. It prints whole lines, at most a minute apart."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.n != self.total:
            tell(str(self))
            self.mininterval: float = min(3 * self.mininterval, 60)


@dataclass(frozen=True)
class Machine:
    """A device and its precision, and this process's place among several."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    micro_batch: int = 64
    compile: bool = False
    checkpoint_seconds: float = 180
    rank: int = 0
    processes: int = 1
    saving_share: float = 1.0  # At most this share of the time goes to checkpoints.

    def __post_init__(self) -> None:
        if self.device.type == "cuda":  # cuDNN would plan anew for every batch's shape.
            torch.backends.cuda.enable_cudnn_sdp(False)

    @staticmethod
    def on(device_name: str | None = None, dtype: str | None = None, **options: Any) -> "Machine":
        """Pick a machine. The default is CUDA in 16 bits, or else MPS or the CPU in float32."""
        device = _pick_device(device_name)
        if dtype is None and device.type == "cuda":
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            dtype = "bfloat16" if has_bf16 else "float16"
        return Machine(device, getattr(torch, dtype or "float32"), **options)

    @property
    def has_fast_bf16(self) -> bool:
        """Whether this is a CPU with bf16 instructions. Any other would emulate them, slowly."""
        return self.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()

    @property
    def is_writer(self) -> bool:
        return self.rank == 0

    def tell(self, message: str) -> None:
        if self.is_writer:
            tell(message)

    def progress(self, label: str, total: int, done: int = 0) -> tqdm:
        options: dict[str, Any] = {"desc": label, "total": total, "initial": done, "leave": False}
        if not (label and self.is_writer):  # Otherwise TQDM_DISABLE decides.
            options["disable"] = True
        if sys.stderr.isatty():
            return tqdm(**options)
        line = "{desc}: step {n} of {total}{postfix}, {remaining} left"
        return _PlainLines(**options, bar_format=line, delay=2, mininterval=2, miniters=1)

    def place(self, model: nn.Module) -> nn.Module:
        """Move a model to the device. If need be, compile it and wrap it for several processes."""
        model.to(self.device)
        if self.compile:
            compile_layers(model)
        return DistributedDataParallel(model) if self.processes > 1 else model

    def micro_batches(
        self, model: nn.Module, batch: list[Item]
    ) -> Iterator[tuple[list[Item], int]]:
        """Yield this process's share of a batch in pieces, each with the weight of its loss.

        DDP averages the processes' gradients, so the weight is their number. A process that gets
        no share must still join the exchange of gradients, so it takes one pair with weight zero.
        """
        mine = batch[self.rank :: self.processes]
        *first, last = chunks(mine or batch[:1], self.micro_batch)
        # The processes exchange their gradients only once, after the last piece.
        with model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext():
            yield from ((piece, self.processes) for piece in first)
        yield last, self.processes if mine else 0

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def barrier(self) -> None:
        self.greatest(0)

    def forget_shapes(self) -> None:
        """Free the graph that MPS keeps for each shape, as packed batches seldom repeat one."""
        if self.device.type == "mps":
            torch.mps.empty_cache()

    @contextmanager
    def writer_first(self) -> Iterator[None]:
        """Hold the other processes back until the first is done, so they find what it wrote."""
        if not self.is_writer:
            self.barrier()
        yield
        if self.is_writer:
            self.barrier()
        self.barrier()

    def mean(self, value: Tensor) -> float:
        """Average a value over the processes. The CPU waits for the device here."""
        if self.processes > 1:
            dist.all_reduce(value)
        return value.item() / self.processes

    def greatest(self, number: int) -> int:
        """Return the greatest of the processes' numbers, without waiting for any device."""
        return int(self.greatest_of_each(torch.tensor(number)))

    def greatest_of_each(self, numbers: Tensor) -> Tensor:
        """Give each entry of a CPU tensor the greatest value that any process has for it."""
        if self.processes > 1:
            dist.all_reduce(numbers, dist.ReduceOp.MAX)
        return numbers

    def map(
        self, work: Callable[[list[Item]], list[Result]], items: Sequence[Item], label: str = ""
    ) -> list[Result]:
        """Run `work` on batches of the items, with no gradient. Return the results in order.

        The processes divide the items among them, and each process gets all of the results.
        """
        # Items of similar length share a batch, so they pad less and finish decoding together.
        order = sorted(range(len(items)), key=lambda i: -len(str(items[i])))
        mine = chunks(order[self.rank :: self.processes], self.micro_batch)
        results: dict[int, Result] = {}
        # Decoding meets new shapes all the time, so it is never compiled.
        eager: Any = torch.compiler.set_stance("force_eager") if self.compile else nullcontext()
        with torch.no_grad(), self.autocast(), eager, self.progress(label, len(mine)) as bar:
            for batch in mine:
                results.update(zip(batch, work([items[i] for i in batch]), strict=True))
                bar.update()
                self.forget_shapes()
        if self.processes > 1:
            shares: list[Any] = [None] * self.processes
            dist.all_gather_object(shares, results)
            results = {i: result for share in shares for i, result in share.items()}
        return [results[i] for i in range(len(items))]


CPU = Machine(torch.device("cpu"))


def _pick_device(name: str | None) -> torch.device:
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and "RANK" not in os.environ,
        "cpu": True,
    }
    choices = [kind for kind in available if available[kind]]
    kind, _, index = (name or choices[0]).partition(":")
    if kind not in choices or (index and not index.isdigit()):
        why = f" {_UNUSABLE_GPU}" if kind == "cuda" and shutil.which("nvidia-smi") else ""
        raise UserError(
            f"--device {name} is not available. Choose from: {', '.join(choices)}.{why}"
        )
    if kind != "cuda":
        return torch.device(kind)
    number = int(os.environ.get("LOCAL_RANK", index or 0))
    if number >= torch.cuda.device_count():
        raise UserError(f"there is no GPU {number}: found {torch.cuda.device_count()}")
    try:
        torch.cuda.set_device(number)
        torch.ones(1, device="cuda").item()  # This fails if torch has no kernels for the card.
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{_UNUSABLE_GPU} Or pass --device cpu. It says: {cause}") from None
    return torch.device("cuda", number)


def device_for(preset: str, name: str | None) -> str | None:
    """Choose the device's name, or None for the default. MPS is too slow for the tiny models."""
    if name is None and _pick_device(None).type == "mps" and preset == "tiny":
        return "cpu"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if name is None and shutil.which("nvidia-smi") and not (torch.cuda.is_available() or hidden):
        warn(f"{_UNUSABLE_GPU} Going on with the CPU; --device cpu silences this.")
    return name


def _reuse_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system and fetching them again each step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def _keep_few_kernels() -> None:
    """Shrink oneDNN's cache of 1,024 kernels, because packed batches seldom repeat a shape."""
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "24")


@contextmanager
def start(device_name: str | None, dtype: str | None, **options: Any) -> Iterator[Machine]:
    """Set up a command's machine and, under torchrun, join the other processes."""
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    machine = Machine.on(device_name, dtype, rank=rank, processes=processes, **options)
    if machine.device.type == "cpu":
        _reuse_freed_memory()
        _keep_few_kernels()
    if processes > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if machine.device.type == "cuda" else "gloo")
    yield machine
    if processes > 1:
        dist.barrier()  # A process that exits right after an exchange of tensors can abort.
        dist.destroy_process_group()
