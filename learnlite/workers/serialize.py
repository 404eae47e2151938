"""Pickle to a file that every rank maps, so that they share one copy of large tensors and arrays."""

import ctypes
import importlib
import io
import marshal
import mmap
import os
import pickle
import sys
import types
from collections import Counter
from typing import IO, Any, NoReturn

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from ..base.torch_private import gradient_hooks
from .parked import is_parked, park

MAPPED_FROM = 2**20
"""Smaller blocks are copied on arrival, and so stay resizable."""
ALIGNMENT = 64
HOST = -1
"""What `get_device` says of a CPU tensor."""
PLAIN_TENSORS = (Tensor, nn.Parameter)
_ALL_MEMORY = ctypes.c_char * sys.maxsize

Block = tuple[int, int, bool]
"""Where it starts in the file, its size, and whether it belongs on a GPU."""


class Serializer(cloudpickle.Pickler):
    """Writes blocks of memory to `file` as they are met, and keeps the pickle itself apart.

    With `unparking`, parked tensors count as being on a GPU.
    """

    def __init__(self, file: IO[bytes] | None, unparking: bool = False) -> None:
        self.file, self.buffer, self.unparking = file, io.BytesIO(), unparking
        self.blocks: dict[tuple[int, int, int, bool], Block] = {}
        self.owners: list[Any] = []  # of the blocks: kept alive, so that no other object takes their address
        self.written = 0
        self.viewed: Counter[int] = Counter()  # by an array's id, the bytes of its views that were met
        self.code: list[Any] = []  # every function and class met
        self.modules: set[str] = set()  # those that were met, or that define any of `code`
        super().__init__(self.buffer, protocol=5)

    def finish(self) -> int:
        """Append the pickle to the file, and return where it starts."""
        assert self.file
        self.file.write(self.buffer.getbuffer())
        self.file.flush()
        self.clear_memo()
        return self.written

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if (
            kind in PLAIN_TENSORS
            and obj.layout == torch.strided
            and not (obj.is_quantized or obj.is_meta or obj.is_nested)
        ):
            return self._reduce_tensor(obj)
        if kind is np.memmap and (whole := _whole_map(obj)) is not None:
            layout = obj.shape, obj.dtype, obj.ctypes.data - whole.ctypes.data, obj.strides
            return _file_view, (whole.filename, whole.mode, whole.offset, whole.nbytes, layout)
        if kind is np.ndarray and obj.size and not obj.dtype.hasobject:
            return self._reduce_array(obj)
        if kind is types.CodeType:  # cloudpickle would drop the file name, and with it a traceback's source lines
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, types.ModuleType) and sys.modules.get(obj.__name__) is obj:
            self.modules.add(obj.__name__)
            if kind is not types.ModuleType:
                return importlib.import_module, (obj.__name__,)  # cloudpickle knows no subclass, such as cudnn's
        if kind is torch.device and obj.type not in ("cpu", "meta"):
            return _read_device, (str(obj),)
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

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        data = tensor.resolve_conj().resolve_neg()
        storage = data.untyped_storage()
        on_gpu = not data.is_cpu or (self.unparking and is_parked(data))
        block = self._block(storage, storage.data_ptr(), storage.nbytes(), data.get_device(), on_gpu)
        layout = data.storage_offset(), tuple(data.shape), data.stride()
        arguments = block, data.dtype, layout, tensor.requires_grad and tensor.is_leaf, type(tensor) is nn.Parameter
        extras = vars(tensor), gradient_hooks(tensor)
        return (_read_tensor, arguments, extras, None, None, _set_extras) if any(extras) else (_read_tensor, arguments)

    def _reduce_array(self, array: np.ndarray) -> Any:
        """Views go as copies until those would outgrow the array behind them, as sliding windows do."""
        whole = _array_behind(array)
        self.viewed[id(whole)] += array.nbytes
        if self.viewed[id(whole)] > whole.nbytes:
            writeable = array.flags.writeable
        elif array.nbytes >= MAPPED_FROM:
            array = whole = array if array.flags.forc else array.copy()
            writeable = True
        else:
            return NotImplemented
        block = self._block(whole, whole.ctypes.data, whole.nbytes, HOST, False)
        layout = array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides
        return _read_array, (block, layout, writeable)

    def _block(self, owner: Any, address: int, size: int, device: int, on_gpu: bool) -> Block:
        key = device, address, size, on_gpu  # an array may share the memory of a parked tensor
        if key not in self.blocks:
            self.blocks[key] = self.written, size, on_gpu
            self.owners.append(owner)
            if self.file and size:
                on_host = owner if device == HOST else owner.cpu()
                self.written += self.file.write(_bytes_at(address if device == HOST else on_host.data_ptr(), size))
                self.written += self.file.write(bytes(-size % ALIGNMENT))
        return self.blocks[key]


class Deserializer(pickle.Unpickler):
    """Reads what a `Serializer` wrote.

    On a rank, every GPU of the sender stands for that rank's `device`. With None, this is the caller: GPU tensors
    are parked, and nothing stays mapped.
    """

    def __init__(self, path: str, start: int, device: torch.device | None) -> None:
        with open(path, "rb") as file:
            self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # writes stay in this process
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.device = device
        self.storages: dict[Block, torch.UntypedStorage] = {}
        super().__init__(io.BytesIO(self.memory[start:]))

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name.startswith("_read_"):
            return getattr(self, name)
        return super().find_class(module, name)

    def _storage(self, block: Block) -> torch.UntypedStorage:
        start, size, on_gpu = block
        if size and block in self.storages:
            return self.storages[block]
        if size >= MAPPED_FROM and self.device is not None:
            storage = torch.frombuffer(self.memory, dtype=torch.uint8, count=size, offset=start).untyped_storage()
        else:
            storage = torch.UntypedStorage(size)
            ctypes.memmove(storage.data_ptr(), self.address + start, size)
        self.storages[block] = storage.to(device=self.device) if on_gpu and self.device else storage
        return self.storages[block]

    def _read_tensor(
        self, block: Block, dtype: torch.dtype, layout: Any, requires_grad: bool, parameter: bool
    ) -> Tensor:
        storage = self._storage(block)
        data = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
        if block[2] and self.device is None:
            park(data)
        return nn.Parameter(data, requires_grad) if parameter else data.requires_grad_(requires_grad)

    def _read_array(self, block: Block, layout: Any, writeable: bool) -> np.ndarray:
        shape, dtype, start, strides = layout
        memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage(block))
        array = np.ndarray(shape, dtype, memory.numpy(), start, strides)
        array.flags.writeable = writeable
        return array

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


def _read_tensor(*_: object) -> NoReturn:
    raise pickle.UnpicklingError("Only a Deserializer can read this pickle.")


def _read_array(*_: object) -> NoReturn:
    raise pickle.UnpicklingError("Only a Deserializer can read this pickle.")


def _read_device(*_: object) -> NoReturn:
    raise pickle.UnpicklingError("Only a Deserializer can read this pickle.")


def _set_extras(tensor: Tensor, extras: Any) -> None:
    attributes, hooks = extras
    vars(tensor).update(attributes)
    wanted = tensor.requires_grad
    for method, hook in hooks:
        getattr(tensor.requires_grad_(), method)(hook)
    tensor.requires_grad = wanted


def _array_behind(view: np.ndarray) -> np.ndarray:
    """The nearest contiguous array of which `view` is a view, or else `view` itself."""
    base: Any = view
    while (base := getattr(base, "base", None)) is not None:  # stride tricks put other objects in between
        if isinstance(base, np.ndarray) and base.flags.forc:
            reach = [(length - 1) * stride for length, stride in zip(view.shape, view.strides)]
            first = view.ctypes.data - base.ctypes.data + sum(step for step in reach if step < 0)
            if 0 <= first <= base.nbytes - view.itemsize - sum(map(abs, reach)):
                return base
    return view


def _bytes_at(address: int, size: int) -> memoryview:
    """No copy, and quicker than the way through a tensor and an array."""
    return memoryview(_ALL_MEMORY.from_address(address))[:size]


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
