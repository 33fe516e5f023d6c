"""A pretend accelerator. Its tensors hold CPU data, and it is as strict as a real device.

Importing this changes PyTorch for good, so only `on_pretend.py` does, in a process of its own.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.autograd.set_multithreading_enabled(False)
DEVICE, aten = torch.device("pretend", 0), torch.ops.aten
# Each gives the host a value, or a shape that depends on values.
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}
waits = []  # every operation for which the host would have waited


class Pretend(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        return cls._make_wrapper_subclass(
            cls, held.shape, **layout, dtype=held.dtype, device=DEVICE
        )

    def __init__(self, held):
        self.held = held

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_host = [x for x in tensors if not isinstance(x, Pretend)]
        if op is not aten.copy_.default and any(x.dim() for x in on_host):
            raise RuntimeError(f"{op} got tensors of two devices")
        if op is aten.embedding.default and not args[1].numel():
            raise RuntimeError("MPS is reported to crash on embedding an empty tensor")
        leaves = kwargs.get("device", DEVICE) not in (DEVICE, torch.device("pretend"), None)
        leaves |= op is aten.copy_.default and not isinstance(args[0], Pretend)
        masks = op is aten.index.Tensor and any(x.dtype == torch.bool for x in tensors[1:])
        if leaves or masks or op.overloadpacket in WAITING:
            waits.append(op)
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        held_args, held_kwargs = tree_map_only(Pretend, lambda x: x.held, (args, kwargs))
        result = op(*held_args, **held_kwargs)
        if leaves:
            return result
        if op._schema.is_mutable and isinstance(result, torch.Tensor):
            written = kwargs.get("out", args[0])
            if written.shape != result.shape:  # the operation has resized it
                written.data = Pretend(result)
            return written
        return tree_map_only(torch.Tensor, Pretend, result)

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        """As a checkpoint from a real device is when it has been loaded."""
        return self.detach().cpu().__reduce_ex__(protocol)


@torch.library.impl("aten::empty_strided", "privateuseone")
def empty_strided(size, stride, dtype=None, **_):
    return Pretend(torch.empty_strided(size, stride, dtype=dtype))


@torch.library.impl("aten::empty.memory_format", "privateuseone")
def empty(size, dtype=None, **_):
    return Pretend(torch.empty(size, dtype=dtype))


@torch.library.impl("aten::_copy_from", "privateuseone")
def copy_from(source, target, non_blocking=False):
    target.held.copy_(source)
    return target
