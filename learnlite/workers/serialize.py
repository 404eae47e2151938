"""Pickle to a file that every rank maps, so that they share one copy of large tensors and arrays."""

import importlib
import io
import marshal
import mmap
import os
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from ..base.torch_private import gradient_hooks
from .parked import is_parked, park

MAPPED_FROM = 2**20
"""Smaller blocks are copied on arrival, and so stay resizable."""
PLAIN_TENSORS = (Tensor, nn.Parameter)


class Serializer(cloudpickle.Pickler):
    """Writes blocks of memory to `file` as they are met, and keeps the pickle itself apart.

    With `unparking`, parked tensors count as being on a GPU.
    """

    def __init__(self, file: IO[bytes] | None, unparking: bool = False) -> None:
        self.file, self.buffer, self.unparking = file, io.BytesIO(), unparking
        self.blocks: dict[tuple[Any, ...], _Block] = {}
        self.code: list[Any] = []  # every function and class met
        self.modules: set[str] = set()  # those that were met, or that define any of `code`
        super().__init__(self.buffer, protocol=5)

    def finish(self) -> int:
        """Append the pickle to the file, and return where it starts."""
        assert self.file
        start = self.file.tell()
        self.file.write(self.buffer.getbuffer())
        self.file.flush()
        return start

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if (
            kind in PLAIN_TENSORS
            and obj.layout == torch.strided
            and not (obj.is_quantized or obj.is_meta or obj.is_nested)
        ):
            data = obj.detach().resolve_conj().resolve_neg()
            storage = data.untyped_storage()
            raw = torch.empty(0, dtype=torch.uint8, device=data.device).set_(storage)
            on_gpu = not data.is_cpu or (self.unparking and is_parked(data))
            block = self._block((data.device, storage.data_ptr(), len(raw)), raw, lambda: raw.cpu().numpy(), on_gpu)
            layout: Any = data.storage_offset(), tuple(data.shape), data.stride()
            arguments = block, data.dtype, layout, obj.requires_grad and obj.is_leaf, kind is nn.Parameter
            extras = vars(obj), gradient_hooks(obj)
            return _tensor, arguments, extras if any(extras) else None, None, None, _set_extras
        if kind is np.memmap and (whole := _whole_map(obj)) is not None:
            layout = obj.shape, obj.dtype, obj.ctypes.data - whole.ctypes.data, obj.strides
            return _file_view, (whole.filename, whole.mode, whole.offset, whole.nbytes, layout)
        if kind is np.ndarray and obj.nbytes >= MAPPED_FROM and not obj.dtype.hasobject:
            order = "F" if obj.flags.f_contiguous else "C"
            block = self._block(
                (obj.ctypes.data, obj.shape, obj.strides), obj, lambda: obj.ravel(order).view(np.uint8), False
            )
            return _array, (block, obj.shape, obj.dtype, order)
        if kind is types.CodeType:  # cloudpickle would drop the file name, and with it a traceback's source lines
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, types.ModuleType) and sys.modules.get(obj.__name__) is obj:
            self.modules.add(obj.__name__)
            if kind is not types.ModuleType:
                return importlib.import_module, (obj.__name__,)  # cloudpickle knows no subclass, such as cudnn's
        if kind is torch.device and obj.type not in ("cpu", "meta"):
            return _read_device, (str(obj),)
        if kind is _Block:
            return _read_block, (obj.start, obj.size, obj.on_gpu)
        if isinstance(obj, torch.optim.Optimizer) or _is_parametrized(obj):
            return object.__new__, (kind,), state_of(obj)
        if (
            isinstance(obj, io.IOBase)
            and not isinstance(obj, io.StringIO | io.BytesIO)
            and obj not in (sys.stdout, sys.stderr)
        ):
            raise TypeError("it is an open file")
        if isinstance(obj, type | types.FunctionType):
            self.code.append(obj)
            self.modules.add(str(obj.__module__))
        return super().reducer_override(obj)

    def _block(self, key: tuple[Any, ...], owner: Any, content: Callable[[], np.ndarray], on_gpu: bool) -> "_Block":
        if key not in self.blocks:
            start = size = 0
            if self.file:
                start = self.file.seek(-self.file.tell() % 64, io.SEEK_CUR)
                size = self.file.write(content().data)
            self.blocks[key] = _Block(owner, start, size, on_gpu)
        return self.blocks[key]


@dataclass(eq=False)
class _Block:
    owner: Any  # kept alive, so that no other object takes its address
    start: int
    size: int
    on_gpu: bool


class Deserializer(pickle.Unpickler):
    """Reads what a `Serializer` wrote.

    On a rank, every GPU of the sender stands for that rank's `device`. With None, this is the caller: GPU tensors
    are parked, and nothing stays mapped.
    """

    def __init__(self, path: str, start: int, device: torch.device | None) -> None:
        with open(path, "rb") as file:
            self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # writes stay in this process
        self.device = device
        super().__init__(io.BytesIO(self.memory[start:]))

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in ("_read_block", "_read_device"):
            return getattr(self, name)
        return super().find_class(module, name)

    def _read_block(self, start: int, size: int, on_gpu: bool) -> Tensor:
        block = torch.empty(0, dtype=torch.uint8)
        if size:
            block = torch.frombuffer(self.memory, dtype=torch.uint8, count=size, offset=start)
        if self.device is not None:
            return block.to(self.device if on_gpu else "cpu", copy=size < MAPPED_FROM)
        block = block.clone()
        if on_gpu:
            park(block)
        return block

    def _read_device(self, name: str) -> torch.device:
        return torch.device(name if self.device is None else str(self.device))


def state_of(obj: Any) -> dict[str, Any]:
    """The attributes that travel."""
    if isinstance(obj, torch.optim.Optimizer):  # its own pickle omits some, and a scheduler patches its `step`
        return {name: value for name, value in vars(obj).items() if name != "step"}
    return dict((nn.Module.__getstate__(obj) if _is_parametrized(obj) else obj.__getstate__()) or {})


def _is_parametrized(obj: Any) -> bool:
    """Such a module refuses pickling, as its class is made on the spot; cloudpickle can send that class."""
    return isinstance(obj, nn.Module) and nn.utils.parametrize.is_parametrized(obj)


def _read_block(start: int, size: int, on_gpu: bool) -> Tensor:
    raise pickle.UnpicklingError("Only a Deserializer can read this pickle.")


def _read_device(name: str) -> torch.device:
    raise pickle.UnpicklingError("Only a Deserializer can read this pickle.")


def _tensor(block: Tensor, dtype: torch.dtype, layout: Any, requires_grad: bool, parameter: bool) -> Tensor:
    data = torch.empty(0, dtype=dtype, device=block.device).set_(block.untyped_storage(), *layout)
    return nn.Parameter(data, requires_grad) if parameter else data.requires_grad_(requires_grad)


def _set_extras(tensor: Tensor, extras: Any) -> None:
    attributes, hooks = extras
    vars(tensor).update(attributes)
    wanted = tensor.requires_grad
    for method, hook in hooks:
        getattr(tensor.requires_grad_(), method)(hook)
    tensor.requires_grad = wanted


def _array(block: Tensor, shape: tuple[int, ...], dtype: np.dtype, order: Any) -> np.ndarray:
    return block.numpy().view(dtype).reshape(shape, order=order)


def _whole_map(view: Any) -> Any:
    """The map of a file that `view` is part of, if another process can open the same."""
    while isinstance(view.base, np.memmap):
        view = view.base
    usable = isinstance(view.base, mmap.mmap) and view.mode != "c" and view.filename and os.path.exists(view.filename)
    return view if usable else None


def _file_view(filename: str, mode: str, offset: int, size: int, layout: Any) -> np.ndarray:
    shape, dtype, start, strides = layout
    return np.ndarray(
        shape, dtype, np.memmap(filename, np.uint8, "r" if mode == "r" else "c", offset, size), start, strides
    )
