"""Every use of a private torch interface, so that a new torch release has one file to break."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

BatchNorm = nn.modules.batchnorm._BatchNorm
RunningNorm = nn.modules.batchnorm._NormBase
"""BatchNorm and InstanceNorm: training updates their statistics, but does not read them."""

PRELOADED = "torch._dynamo"
"""What the first optimizer or DDP wrapper imports, which takes as long as torch itself."""


def arm_reducer(wrapper: DistributedDataParallel) -> None:
    """Make the next backward pass exchange gradients, as the wrapper's own forward would."""
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer._rebuild_buckets()
    wrapper.reducer.prepare_for_backward([])


def release_reducer(wrapper: DistributedDataParallel) -> None:
    """Take the wrapper's hooks off the parameters."""
    wrapper._remove_autograd_hooks()


def comm_hooks(wrapper: DistributedDataParallel) -> list[tuple[Callable[..., Any], object]]:
    """The communication hooks registered on the wrapper, each with its state."""
    return wrapper._comm_hooks


def inside_ddp_forward(wrapper: DistributedDataParallel) -> AbstractContextManager[None]:
    """Lets `torch.compile` split its graph at bucket borders, so that exchange overlaps backward."""
    return wrapper._inside_ddp_forward()


def default_store() -> torch.distributed.Store:
    """The key-value store behind the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def persistent_buffers(module: nn.Module) -> list[Tensor]:
    """The module's own buffers that belong to its state dict."""
    return [
        b for name, b in module._buffers.items() if b is not None and name not in module._non_persistent_buffers_set
    ]


def stop_loader_workers(iterator: object) -> None:
    """End a loader's workers now. A traceback can keep the iterator, and with it the workers, alive."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


@contextmanager
def compiled(model: nn.Module, options: dict[str, Any]) -> Iterator[None]:
    """Like `model.compile(**options)`, which cannot be undone, and passes over torch's own classes (`Sequential`)."""
    before = model._compiled_call_impl

    def call(*inputs: Any, **kwargs: Any) -> Any:
        return model._call_impl(*inputs, **kwargs)

    model._compiled_call_impl = torch.compile(call, **options)
    try:
        yield
    finally:
        model._compiled_call_impl = before


def is_compiled(model: nn.Module) -> bool:
    """Whether `model.compile()` is in force."""
    return model._compiled_call_impl is not None
