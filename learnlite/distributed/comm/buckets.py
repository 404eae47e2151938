"""DDP's communication hook for CPU ranks, which sends the buckets of gradients through a transport."""

import torch
import torch.distributed as dist
from torch import Tensor

from .transport import Transport


class Buckets:
    """The hook's state. The last bucket of a backward pass carries a flag, which saves the ranks an exchange."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.flag = False  # this rank's
        self.any_flag: bool | None = None  # None until the last bucket has come back
        self.error: Exception | None = None  # raised through autograd, it would lose its type


def average_through_transport(buckets: Buckets, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """The hook."""
    if buckets.error is None:
        try:
            any_flag = buckets.transport.add(bucket.buffer(), 1 / buckets.transport.size, buckets.flag)
            buckets.any_flag = any_flag if bucket.is_last() else None
        except Exception as error:
            buckets.error = error
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done
