import os
import resource

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from learnlite import launch
from learnlite.distributed.comm.same_host import SLOT_BYTES
from learnlite.distributed.comm.transport import DIRECT_BYTES
from learnlite.distributed.comm.world import joined
from learnlite.distributed.launch.threads import is_default
from tests.support import On, close, items, learner, plain_loop, weights


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("shared", [True, False])
def test_collectives(ranks, shared):
    def part(rank):
        return torch.randn(DIRECT_BYTES // 3, generator=torch.Generator().manual_seed(rank))

    def job(rank):
        with joined(torch.device("cpu"), shared) as world:
            assert world.sum(rank + 1) == ranks * (ranks + 1) // 2 and world.any(rank == 1) and not world.any(0)
            assert world.gather("x" * 100 * rank) == ["x" * 100 * each for each in range(ranks)]
            assert world.broadcast(rank, source=1) == 1 and world.local_rank == rank
            assert world.sum(torch.ones(2, 3, dtype=torch.bool).t()).tolist() == [[ranks] * 2] * 3
            assert world.transport.add(torch.ones(2), flag=rank == 1) and not world.transport.add(torch.ones(2))
            assert world.sum(part(0)[:9]).allclose(ranks * part(0)[:9])
            return type(world.transport).__name__, world.sum(part(rank))

    before = set(os.listdir("/dev/shm"))
    kinds, sums = zip(*launch(job, ranks))
    assert set(kinds) == {"SameHost" if shared else "Transport"}
    assert all(torch.equal(each, sums[0]) for each in sums)
    close(sums[0], sum(map(part, range(ranks))), 1e-5)
    assert not [
        name for name in set(os.listdir("/dev/shm")) - before if not name.startswith(("torch_", "sem.", "vader"))
    ]


@pytest.mark.parametrize("short", [False, True])
def test_many_buckets_through_shared_memory_or_gloo_when_memory_is_short(short):
    def wide():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 400), nn.Tanh(), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 3)).double()

    def job():
        limits, kinds = resource.getrlimit(resource.RLIMIT_FSIZE), []
        resource.setrlimit(resource.RLIMIT_FSIZE, (SLOT_BYTES if short else limits[0], limits[1]))
        look = On(epoch_end=lambda learn, _: kinds.append(type(learn.world.transport).__name__))
        learn = learner(model=wide(), callbacks=[look]).to_distributed(bucket_cap_mb=0.01, find_unused_parameters=True)
        learn.fit(1, 0.01)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return weights(learn.model), kinds

    for trained, kinds in launch(job, 3):
        close(trained, plain_loop(DataLoader(items(23), 12), wide(), lr=0.01)[0])
        assert kinds == ["Transport" if short else "SameHost"]


def test_a_thread_count_of_the_users_is_kept():
    before = torch.get_num_threads()
    torch.set_num_threads(os.cpu_count() + 1)
    try:
        assert not is_default() and launch(torch.get_num_threads, 2) == [os.cpu_count() + 1] * 2
    finally:
        torch.set_num_threads(before)
