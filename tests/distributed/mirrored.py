"""One rank of a world of any size, whose peers all answer with the message that it sent them."""

from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed.fake_pg import FakeStore

from learnlite import Callback
from learnlite.distributed.comm import world
from learnlite.distributed.launch import group


class Mirror:
    """Stands in for a transport's gloo group, and counts what is sent."""

    def __init__(self, real):
        self.rank, self.size = real.rank, real.size
        self.messages = self.bytes = 0

    def recv(self, tensors, peer, tag):
        self.inbox = tensors[0]
        return self

    def send(self, tensors, peer, tag):
        self.inbox.copy_(tensors[0])
        self.messages += 1
        self.bytes += tensors[0].nbytes
        return self

    def wait(self, *_):
        pass


class MirroredTransport(world.Transport):
    def __init__(self, real):
        super().__init__(Mirror(real))

    def broadcast(self, flat, source):
        pass

    def add(self, flat, scale=1.0):
        flat.mul_(scale * self.size)


class KeepGradients(Callback):
    """The fake group cannot give DDP a bucket back."""

    def on_train_begin(self, **_):
        self.learn.model.register_comm_hook(None, noop_hook)


@contextmanager
def mirrored(learn, size):
    """Make `learn` rank 0 of `size`, a power of two."""
    group.teardown_distrib()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        with (
            mock.patch.object(world, "new_gloo_group", lambda timeout: dist.new_group(backend="fake")),
            mock.patch.object(world, "Transport", MirroredTransport),
            mock.patch.object(group, "choose_interface"),
        ):
            learn.callbacks.append(KeepGradients())
            yield learn.to_distributed(shared_memory=False)
    finally:
        group.teardown_distrib()
