"""Where the work runs: the device, the precision and, under torchrun, the other processes."""

import ctypes
import os
import platform
import random
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from icap import torchrun
from icap.errors import UserError, tell, warn
from icap.lists import chunks

Item = TypeVar("Item")
Result = TypeVar("Result")
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_UNUSABLE_GPU = f"torch {torch.__version__} cannot use this machine's GPU: see TORCH in the README."


def seed_everything(*key: object) -> None:
    """Seed from a key such as (seed, name, step), so that a checkpoint needs no random state."""
    random.seed(str(key))
    torch.manual_seed(random.getrandbits(63))


def dtype_name(dtype: str | torch.dtype) -> str:
    """Return "float32" for that, for "fp32" or for `torch.float32`. Likewise for the other two."""
    name = str(dtype).lower().removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if name not in _DTYPES.values():
        raise UserError(f"the dtype {dtype} is none of: {', '.join(_DTYPES)}")
    return name


class _PlainLines(tqdm):
    """A progress bar for a log file. It prints whole lines, at most a minute apart."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.n != self.total:
            tell(str(self))
            self.mininterval: float = min(3 * self.mininterval, 60)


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
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            dtype = "bfloat16" if has_bf16 else "float16"
        return Machine(device, getattr(torch, dtype_name(dtype or "fp32")), **options)

    def hardware(self) -> dict[str, Any]:
        """Describe what rounds the arithmetic, and so decides the luck of a training."""
        if self.device.type == "cuda":
            return {"processor": torch.cuda.get_device_name(self.device)}
        if self.device.type != "cpu":
            return {"processor": self.device.type}
        return {"processor": _cpu_name(), "threads": torch.get_num_threads()}

    def progress(self, label: str, total: int, done: int = 0) -> tqdm:
        options: dict[str, Any] = {"desc": label, "total": total, "initial": done, "leave": False}
        if not (label and self.rank == 0):  # Otherwise TQDM_DISABLE decides.
            options["disable"] = True
        if sys.stderr.isatty():
            return tqdm(**options)
        line = "{desc}: step {n} of {total}{postfix}, {remaining} left"
        return _PlainLines(**options, bar_format=line, delay=2, mininterval=2, miniters=1)

    @contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        """Undo any seeding afterwards, so that the caller's own random numbers do not repeat."""
        state = random.getstate()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            yield
        random.setstate(state)

    def write(self, action: Callable[[], object]) -> None:
        """Let one process write while the others wait, so that all of them see the same files."""
        self.greatest(0)
        if self.rank == 0:
            action()
        self.greatest(0)

    def forget_shapes(self) -> None:
        """Free the graph that MPS keeps for each shape, as packed batches seldom repeat one."""
        if self.device.type == "mps":
            torch.mps.empty_cache()

    def shared(self, model: nn.Module) -> nn.Module:
        """Wrap a model so that the processes average its gradients, if there are several."""
        return DistributedDataParallel(model) if self.processes > 1 else model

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
        if self.processes > 1:
            dist.all_reduce(value)
        return value.item() / self.processes

    def greatest(self, number: int) -> int:
        """Return the greatest of the processes' numbers, without waiting for any device."""
        shared = torch.tensor(number)
        if self.processes > 1:
            dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    def map(
        self, work: Callable[[list[Item]], Iterable[Result]], items: Sequence[Item], label: str = ""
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
        mixed = self.dtype != torch.float32
        autocast = torch.autocast(self.device.type, self.dtype) if mixed else nullcontext()
        with torch.no_grad(), autocast, eager, self.progress(label, len(mine)) as bar:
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


def _cpu_name() -> str:
    """Name the CPU. Virtual machines often give vague names, so Linux's model number is added."""
    listing = Path("/proc/cpuinfo")
    text = listing.read_text() if listing.exists() else ""
    fields = dict(re.findall(r"(?m)^(model name|model)\s*: (.+)$", text))
    if len(fields) == 2:
        return f"{fields['model name']} (model {fields['model']})"
    return platform.processor() or platform.machine()


def _pick_device(name: str | None) -> torch.device:
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and not torchrun.launched(),
        "cpu": True,
    }
    choices = [kind for kind in available if available[kind]]
    kind, _, index = str(name or choices[0]).lower().partition(":")
    if kind not in choices or (index and not index.isdigit()):
        why = f" {_UNUSABLE_GPU}" if kind == "cuda" and shutil.which("nvidia-smi") else ""
        raise UserError(f"--device {name} is not one of: {', '.join(choices)}.{why}")
    if kind != "cuda":
        return torch.device(kind)
    number = torchrun.local_rank() if torchrun.launched() else int(index or 0)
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


def dtype_for(device: str | None, earlier: dict[str, str], pretrained: bool = False) -> str | None:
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


def _tune_cpu_memory() -> None:
    # This stops glibc from returning large blocks to the system and fetching them again each step.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        trim_threshold = -1  # These two are glibc's numbers for the options.
        mmap_max = -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
    # oneDNN would keep 1,024 kernels, but packed batches seldom repeat a shape.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "24")


@contextmanager
def start(
    device: str | None, dtype: str | None, micro_batch: int = 64, compile: bool = False
) -> Iterator[Machine]:
    """Set up a command's machine and, under torchrun, join the other processes."""
    rank = torchrun.rank()
    processes = torchrun.processes()
    options = {"micro_batch": micro_batch, "compile": compile, "rank": rank, "processes": processes}
    machine = Machine.on(device, dtype, **options)
    if machine.device.type == "cpu":
        _tune_cpu_memory()
    if processes > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if machine.device.type == "cuda" else "gloo")
    yield machine
    if processes > 1:
        dist.barrier()  # A process that exits right after an exchange of tensors can abort.
        dist.destroy_process_group()
