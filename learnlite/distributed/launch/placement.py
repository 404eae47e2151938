"""Which GPU a rank is meant to use.

A program names one in many ways, and often by accident: a plain `.cuda()` means GPU 0 on every rank. So a way
counts only if it gives each rank of a host a GPU of its own.
"""

import torch

from ...base import device as devices
from ..comm.world import GroupWorld
from . import group


def select_likely_gpu(given: int | None, device: torch.device) -> None:
    """Before the ranks have met, make the GPU that this one will probably get current. `device` is the learner's."""
    index = group.asked_gpu if given is None else given
    if index is None:  # GPU 0 may be the accident
        index = device.index or _index(devices.current_gpu()) or group.local_gpu()
    if index < devices.gpu_count():
        group.choose_gpu(index)


def agree_on_gpu(world: GroupWorld, device: torch.device, current_before: torch.device | None) -> int:
    """The id of this rank's GPU. `device` is the learner's, and `current_before` was current at `to_distributed`."""
    ids = [group.asked_gpu, device.index, _index(current_before), _index(devices.current_gpu()) or 0]
    if devices.gpu_count() == 1:  # the launcher has chosen for this rank
        ids = [0] * len(ids)
    ranks = world.gather([None if index is None else devices.identity(index) for index in ids], "the choice of GPUs")
    for way, index in enumerate(ids):
        named = [ranks[rank][way] for rank in world.neighbours]
        if index is not None and None not in named and len(set(named)) == len(named):
            return index
    return world.local_rank


def _index(device: torch.device | None) -> int | None:
    return None if device is None else device.index
