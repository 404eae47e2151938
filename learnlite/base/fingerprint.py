"""A checksum of a tensor that is computed where the tensor is, at the speed of memory."""

import zlib

import torch
from torch import Tensor

ROW = 1021
"""Words. The number is odd, so that flipping the sign of each still changes their sum, which wraps around."""


def fingerprint(tensor: Tensor) -> str:
    """The type, the shape and a checksum of every bit, alike on all devices. Sums by row and column notice order."""
    flat = tensor.detach().to_dense().resolve_conj().reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.itemsize % 4:
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    whole = len(data) - len(data) % (4 * ROW)
    sums = []
    if whole:
        words = data[:whole].view(torch.int32).view(-1, ROW)
        sums = [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
    checksum = zlib.crc32(torch.cat([*sums, data[whole:]]).cpu().numpy().data)
    return f"{tensor.dtype} {tuple(tensor.shape)} {checksum:08x}"
