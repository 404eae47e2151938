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
        self.sending: list[dist.Work] = []
        self.error: Exception | None = None  # raised through autograd, it would lose its type

    def send(self, bucket: dist.GradBucket) -> None:
        """Earlier buckets travel while backward goes on, and the last one waits for them."""
        scale = 1 / self.transport.size
        if bucket.is_last():
            self.any_flag = self.transport.add(bucket.buffer(), scale, self.flag)
            while self.sending:
                self.sending.pop().wait()
        elif work := self.transport.start_adding(bucket.buffer(), scale):
            self.sending.append(work)


def average_through_transport(buckets: Buckets, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """The hook."""
    if buckets.error is None:
        try:
            buckets.send(bucket)
        except Exception as error:
            buckets.error = error
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done
