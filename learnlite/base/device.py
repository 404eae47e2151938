"""All that learnlite knows about devices. It asks what a device can do, and not what it is called.

"The GPUs" are accelerators that a process can choose among, such as CUDA's, ROCm's and Intel's. Apple's MPS is
none of them: it is used where a model or a `device` argument names it, and by one rank only.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")
FUSING_DEVICES = "cpu", "cuda"
"""The kinds on which every supported torch has fused Adam and SGD."""
_in_use: list[torch.device] = []


def gpu_count() -> int:
    """How many GPUs this process sees. Asking opens none."""
    if not (torch.accelerator.is_available() and is_gpu(_accelerator())):
        return 0
    return torch.accelerator.device_count()


@cache
def is_gpu(device: torch.device) -> bool:
    """Whether `device` is of a kind that ranks can be spread over."""
    return device.type != "cpu" and hasattr(_module(device), "set_device")


def is_lone_accelerator(device: torch.device) -> bool:
    """Whether `device` is an accelerator that only one rank can use, as MPS is."""
    return device.type != "cpu" and not is_gpu(device)


def gpu(index: int) -> torch.device:
    """The GPU with this id."""
    return torch.device(_accelerator().type, index)


def check_gpu(index: int) -> None:
    """Refuse a GPU id that cannot exist. Without GPUs, any other stands for a CPU rank."""
    count = gpu_count()
    if index < 0 or (count and index >= count):
        raise ValueError(f"There is no GPU {index}: ids count from 0, and this process sees {count} GPU(s).")


def identity(index: int) -> str:
    """What tells a GPU from the host's others, though each process may number them in its own way."""
    check_gpu(index)
    return str(getattr(_module(gpu(index)).get_device_properties(index), "uuid", index))


def current_gpu() -> torch.device | None:
    """The GPU that `.cuda()` would use; None if this process has not started on GPUs."""
    try:  # counting the GPUs would start the driver, in a CPU job or a loader's worker too
        kind = torch.accelerator.current_accelerator()
    except RuntimeError:  # torch 2.6, where there is none
        return None
    if not (kind and is_gpu(kind) and _module(kind).is_initialized()):
        return None
    return gpu(torch.accelerator.current_device_index())


def gpu_ids_from(device: torch.device, count: int) -> list[int]:
    """The ids of `count` GPUs, with the one that `device` means first."""
    first = (indexed(device).index or 0) if is_gpu(device) else 0
    return [(first + place) % gpu_count() for place in range(count)]


def default_device(model: nn.Module) -> torch.device:
    """The model's accelerator, else whichever GPU is current when the work starts, else the CPU."""
    device = next((p.device for p in model.parameters()), CPU)
    return _accelerator() if device == CPU and gpu_count() else device


def indexed(device: torch.device) -> torch.device:
    """`device`, with the current GPU's id if it is a GPU and has none."""
    if device.index is not None or not is_gpu(device):
        return device
    return current_gpu() or torch.device(device.type, 0)


def select(device: torch.device) -> None:
    """Make `device` the current GPU, if it is a GPU. That opens it."""
    if is_gpu(device):
        torch.accelerator.set_device_index(indexed(device).index)


@contextmanager
def using(devices: Sequence[torch.device]) -> Iterator[None]:
    """For the length of a block, count `devices` as in use, and make the first the current GPU."""
    devices = [indexed(device) for device in devices if hasattr(_module(device), "get_rng_state")]
    before = list(_in_use)
    with ExitStack() as stack:
        if devices and is_gpu(devices[0]):
            # Unlike `select`, this does not open the earlier GPU when it goes back to it.
            stack.enter_context(_module(devices[0]).device(devices[0].index))
        _in_use.extend(device for device in dict.fromkeys(devices) if device not in before)
        try:
            yield
        finally:
            _in_use[:] = before


def accelerators_in_use() -> list[torch.device]:
    """Those of the work at hand, or else the current GPU if this process has started on one."""
    if _in_use:
        return list(_in_use)
    device = current_gpu()
    return [device] if device else []


def seed(device: torch.device, value: int) -> None:
    """Seed an accelerator's generator."""
    set_generator_state(device, torch.Generator(device).manual_seed(value).get_state())


def generator_state(device: torch.device) -> Tensor:
    """The state of an accelerator's generator. Reading it does not wait for the device."""
    return _module(device).get_rng_state(device)


def set_generator_state(device: torch.device, state: Tensor) -> None:
    """Put back what `generator_state` returned."""
    _module(device).set_rng_state(state, device)


@cache
def keeps_numbers(device: torch.device) -> bool:
    """Whether losses and counts stay on `device`, so that the host need not wait for it. They need float64."""
    return device.type != "cpu" and has_float64(device)


@cache
def has_float64(device: torch.device) -> bool:
    """False for MPS, and for some of Intel's GPUs."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device).add_(1)
    except (TypeError, RuntimeError) as error:
        if not any(word in str(error) for word in ("float64", "fp64")):
            raise
        return False
    return True


def own_backend(device: torch.device) -> str | None:
    """The collective library for this kind of GPU, such as "nccl", if torch was built with it."""
    name = torch.distributed.Backend.default_device_backend_map.get(device.type, "gloo")
    return name if name != "gloo" and torch.distributed.is_backend_available(name) else None


def is_idle(device: torch.device) -> bool:
    """Whether a GPU has done all the work that this thread's stream was given."""
    return torch.accelerator.current_stream(device).query()


def synchronize(device: torch.device) -> None:
    """Wait until `device` has done its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def describe(device: torch.device) -> str:
    """The device, with a GPU's model and memory."""
    if not is_gpu(device):
        return str(device)
    properties = _module(device).get_device_properties(device)
    return f"{device} ({properties.name}, {properties.total_memory / 2**30:.0f} GiB)"


def library_versions() -> list[str]:
    """The GPU libraries that torch was built with."""
    versions = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip, "XPU": getattr(torch.version, "xpu", None)}
    if torch.distributed.is_nccl_available():
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return [f"{name} {version}" for name, version in versions.items() if version]


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A copy to a GPU goes through pinned memory, so that the host need not wait for it."""
    plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not (plain and is_gpu(device)):
        return tensor.to(device)
    if not tensor.is_pinned():  # `pin_memory` would take the gaps of a slice along
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def _accelerator() -> torch.device:
    device = torch.accelerator.current_accelerator()
    assert device is not None
    return device


def _module(device: torch.device) -> Any:
    """`torch.cuda`, `torch.mps` or their like; None where torch has none."""
    return getattr(torch, device.type, None)


if hasattr(os, "register_at_fork"):  # a forked loader worker cannot use its parent's GPUs
    os.register_at_fork(after_in_child=_in_use.clear)
