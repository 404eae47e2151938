"""Which device to compute on, and how tensors get there."""

import torch
from torch import Tensor, nn


def default_device(model: nn.Module) -> torch.device:
    """The model's GPU, else the current GPU, else the CPU."""
    current = next((p.device for p in model.parameters()), torch.device("cpu"))
    if current.type == "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    return current


def check_gpu(gpu: int) -> None:
    """Refuse a GPU id that cannot exist. Without CUDA, any other stands for a CPU rank."""
    count = torch.cuda.device_count()
    if gpu < 0 or (count and gpu >= count):
        raise ValueError(f"There is no GPU {gpu}: ids count from 0, and this process sees {count} GPU(s).")


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A copy to a GPU is pinned, so that the host need not wait for it."""
    if not (device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided):
        return tensor.to(device)
    if 0 in tensor.stride():  # an expanded tensor cannot be pinned
        tensor = tensor.contiguous()
    return tensor.pin_memory().to(device, non_blocking=True)
