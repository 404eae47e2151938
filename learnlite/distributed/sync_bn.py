"""BatchNorm whose statistics are those of all ranks' batches."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..base.torch_private import BatchNorm


@contextmanager
def synchronised_norms(model: nn.Module) -> Iterator[None]:
    """Replace each BatchNorm by a SyncBatchNorm on the same tensors, for the length of a block."""
    places = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, BatchNorm)
    ]
    try:
        for parent, name, norm in places:
            setattr(parent, name, nn.SyncBatchNorm.convert_sync_batchnorm(norm))
        yield
    finally:
        for parent, name, norm in places:
            setattr(parent, name, norm.train(getattr(parent, name).training))
