"""Tensors that were on a rank's GPU, and wait on the caller's CPU so that the caller need not open a GPU.

A callback's average or a module's cached table must be on the GPU again for the next call, as in one process.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MARK = "learnlite_parked"  # on the storage, where no saved file takes it along
anything_parked = False


def park(tensor: Tensor) -> None:
    """Note that this CPU tensor belongs on a GPU."""
    global anything_parked
    anything_parked = True
    setattr(tensor.untyped_storage(), _MARK, True)


def is_parked(tensor: Tensor) -> bool:
    """Whether it belongs on a GPU, and is not on one."""
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), _MARK)


def unpark(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Move the parked ones among `tensors` to `device`, in place. Those that shared memory still do."""
    moved: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    for tensor in filter(is_parked, tensors):
        storage = tensor.untyped_storage()
        if storage not in moved:
            moved[storage] = storage.to(device=device)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        tensor.data = torch.empty(0, dtype=tensor.dtype, device=device).set_(moved[storage], *layout)
