"""Pickle the objects that ranks send each other."""

import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn


class _Pickler(cloudpickle.Pickler):
    """torch's own pickle of a tensor is ten times slower, and carries the whole storage of a slice."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor) and not (obj.is_cpu or obj.is_meta):
            return _on_own_gpu, (obj.detach().cpu(), obj.device.type, obj.requires_grad, isinstance(obj, nn.Parameter))
        plain = type(obj) is Tensor and obj.is_cpu and obj.layout == torch.strided and not obj.requires_grad
        if not (plain and obj.numel()) or obj.is_quantized:
            return super().reducer_override(obj)
        return _tensor, (pickle.PickleBuffer(as_bytes(obj).numpy().data), obj.dtype, tuple(obj.shape))


def as_bytes(tensor: Tensor) -> Tensor:
    """A tensor's values as flat bytes, copied only if they are not in order already."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def dumps(value: object) -> bytes:
    """What `pickle.loads` turns back into `value`."""
    _Pickler(stream := io.BytesIO(), protocol=5).dump(value)
    return stream.getvalue()


def _on_own_gpu(values: Tensor, kind: str, requires_grad: bool, parameter: bool) -> Tensor:
    """On the receiver's current GPU. torch's pickle would open the sender's."""
    tensor = values.to(kind)
    return nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


def _tensor(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape)
