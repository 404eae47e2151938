"""The `torch._C._cuda_*` bindings that a CPU build lacks. torch's own Python runs on top, lazy start-up included."""

import importlib
import os
import time
import warnings
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch

from . import stream
from .stream import sim, streams

MEMORY = 2**34
CLOCK = 1.5e9
LIKE_MPS = bool(os.environ.get("SIMCUDA_LIKE_MPS"))
"""Gives the GPU the limits of Apple's: no float64, no `set_device`, and no collectives, not even gloo's."""

driver = SimpleNamespace(visible=None, in_bad_fork=False)
_library = torch.library.Library("simcuda", "IMPL")


def visible_gpus():
    """The machine's numbers for this process's GPUs. The driver reads the variable once, when it starts."""
    if driver.visible is not None:
        return driver.visible
    present = [str(gpu) for gpu in range(int(os.environ.get("SIMCUDA_GPUS", 8)))]
    asked = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present))
    return [int(gpu) for gpu in asked.split(",") if gpu in present]


def start_driver():
    """Even counting the GPUs through the driver starts it, after which no forked child can use it."""
    driver.visible = visible_gpus()
    sim.set_visible(len(driver.visible))
    return len(driver.visible)


def check_dtype(tensor):
    if LIKE_MPS and tensor.is_cuda and tensor.dtype == torch.float64:
        raise TypeError("This GPU does not support float64.")


def _initialize():
    if not start_driver():
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda.default_generators = tuple(torch.Generator() for _ in driver.visible)


def _after_fork():
    driver.in_bad_fork = driver.visible is not None


def _set_device(gpu):
    torch.cuda.init()
    sim.select(gpu)
    sim.open(gpu)  # since CUDA 12, choosing a GPU makes a context on it


def _exchange_device(gpu):
    if gpu < 0:
        return -1
    before = torch.cuda.current_device()
    sim.select(gpu)
    return before


def _properties(gpu):
    return SimpleNamespace(
        name="Simulated GPU",
        major=8,
        minor=0,
        total_memory=MEMORY,
        multi_processor_count=1,
        uuid=f"GPU-{visible_gpus()[gpu]}",
    )


def _memory_stats(gpu):
    counts = {"all": {"current": sim.held(gpu), "peak": sim.peak(gpu)}}
    return {"allocated_bytes": counts, "reserved_bytes": counts}


def _new_storage(cls, *size, **options):
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(cls, *size, **options)
    return torch.empty(size or 0, dtype=torch.uint8, **options).untyped_storage()


def _resize_storage(storage, size):
    """As FSDP frees and refills its weights."""
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    assert not (size and storage.nbytes()), "The simulator keeps no values when it resizes a storage."
    sim.resize_storage(storage, size)
    return storage


class Event(torch.Event):
    """It is never recorded, and so nothing waits for it."""

    def __new__(cls, **_):
        return super().__new__(cls, "cuda")

    def record(self, stream=None):
        pass


class SideStream:
    """Its work goes into the GPU's one queue, so it never has to wait for other work."""

    def __init__(self, *_, **__):
        pass

    def record_event(self):
        return Event()

    wait_event = wait_stream = __init__


def _broadcast(tensors, gpus, _buffer_size):
    return [[tensor.detach().to(torch.device("cuda", gpu)) for tensor in tensors] for gpu in gpus]


def _scatter(tensor, gpus, sizes, dim, _streams):
    chunks = tensor.split(sizes, dim) if sizes else tensor.chunk(len(gpus), dim)
    return [chunk.to(torch.device("cuda", gpu)) for chunk, gpu in zip(chunks, gpus)]


def _gather(tensors, dim, gpu):
    return torch.cat([tensor.to("cpu" if gpu == -1 else torch.device("cuda", gpu)) for tensor in tensors], dim)


def install():
    sim.set_visible(len(visible_gpus()))
    os.register_at_fork(after_in_child=_after_fork)
    _library.impl("is_idle", lambda gpu: streams[gpu].is_idle(), "CompositeExplicitAutograd")
    _library.impl("synchronize", lambda gpu: streams[gpu].synchronize(), "CompositeExplicitAutograd")
    vars(torch._C).update(
        _cuda_getDeviceCount=start_driver,
        _cuda_init=_initialize,
        _cuda_getDevice=lambda: sim.current(),
        _cuda_setDevice=_set_device,
        _accelerator_setDeviceIndex=_set_device,
        _cuda_hasPrimaryContext=sim.is_open,
        _cuda_synchronize=lambda: streams[sim.current()].synchronize(),
        _cuda_set_sync_debug_mode=lambda mode: setattr(stream, "sync_debug_mode", mode),
        _cuda_get_sync_debug_mode=lambda: stream.sync_debug_mode,
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=sim.reset_peak,
        _cuda_setMemoryFraction=lambda fraction, gpu: sim.set_limit(gpu, int(fraction * MEMORY)),
        _cuda_sleep=lambda cycles: streams[sim.current()].enqueue(partial(time.sleep, cycles / CLOCK)),
        _cuda_emptyCache=lambda: None,
        _cuda_getArchFlags=lambda: None,
        _cuda_getCurrentRawStream=lambda gpu: 0,
        _broadcast_coalesced=_broadcast,
        _scatter=_scatter,
        _gather=_gather,
    )
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = _new_storage, _resize_storage
    warnings.filterwarnings("ignore", "PyTorch (was compiled without cuDNN|is not compiled with NCCL)")
    # These were chosen when `torch.cuda` was imported, or lie in libraries that only a CUDA build has.
    vars(torch.cuda).update(
        _cudart=SimpleNamespace(),
        _is_in_bad_fork=lambda: driver.in_bad_fork,
        _device_count_nvml=lambda: len(visible_gpus()),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        _get_device_properties=_properties,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        current_stream=lambda device=None: torch.accelerator.current_stream(device),
        default_stream=lambda device=None: torch.accelerator.current_stream(device),
        set_stream=lambda stream: None,
        stream=lambda stream: nullcontext(),
        Stream=SideStream,
        Event=Event,
    )
    if LIKE_MPS:
        importlib.import_module("torch._dynamo")  # which looks it up
        del torch.cuda.set_device
