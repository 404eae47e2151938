"""A rank fails while the others' GPUs wait for it inside NCCL."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from learnlite import RankFailure, launch, rank_distrib
from tests.gpus import require_gpus
from tests.support import On, close, finish, free_port, items, learner, plain_loop, script, start, weights

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]
BATCHES = list(DataLoader(items(40), 8))


@pytest.fixture(autouse=True)
def two_gpus():
    require_gpus(2)


def run_out_of_memory(*_):
    torch.cuda.set_per_process_memory_fraction(0.001)
    torch.empty(2**30, device="cuda")


def die(*_):
    torch.cuda.synchronize()  # or the step before might die with it
    os.kill(os.getpid(), signal.SIGKILL)


def in_third_backward(fault, rank=1):
    return On(rank, backward_begin=lambda _, state: state.iteration == 2 and state.last_loss.register_hook(fault))


def reading(total, fault):
    """A callback in which all ranks wait for the GPU, behind a sum that rank 1 does not reach at the third step."""

    def before_forward(learn, state):
        if (state.iteration, learn.world.rank) == (2, 1):
            fault()
        total(learn, torch.ones(1, device=learn.device)).item()

    return On(loss_begin=before_forward)


def world_sum(learn, x):
    return learn.world.sum(x)


def own_all_reduce(_, x):
    dist.all_reduce(x)
    return x


@pytest.mark.parametrize(
    ("callback", "kind", "message"),
    [
        (in_third_backward(run_out_of_memory), torch.OutOfMemoryError, "out of memory.*rank 1"),
        (in_third_backward(run_out_of_memory, rank=0), torch.OutOfMemoryError, "out of memory.*rank 0"),
        (in_third_backward(die), RankFailure, "Rank 1 was killed"),
        (reading(world_sum, run_out_of_memory), torch.OutOfMemoryError, "out of memory.*rank 1"),
        (reading(world_sum, die), RankFailure, "Rank 1 was killed"),
        (reading(own_all_reduce, die), RankFailure, "Rank 1 was killed"),
    ],
    ids=["memory", "memory on rank 0", "killed", "memory, reading", "killed, reading", "killed, own collective"],
)
def test_the_cause_and_the_progress_come_home_within_10_s(callback, kind, message):
    learn = learner(40).to_distributed([0, 1])
    learn.validate()  # the time counts from a warm start
    began = time.monotonic()
    with pytest.raises(kind, match=f"(?s){message}"):
        learn.fit(1, 0.1, callbacks=[callback])
    assert time.monotonic() - began < 10
    close(learn.model, plain_loop(BATCHES[:2])[0])


@pytest.mark.parametrize("rank", [0, 1])
def test_a_device_side_assert_is_the_error_shown_and_the_other_ranks_progress_comes_home(rank):
    x, y = items(40).tensors
    y[16 + 4 * rank] = 7
    learn = learner(TensorDataset(x, y)).to_distributed([0, 1])
    with pytest.raises(RuntimeError, match=f"(?s)device-side assert.*rank {rank}") as caught:
        learn.fit(1, 0.1)
    assert "in fit" in str(caught.value.__cause__)
    close(learn.model, plain_loop(BATCHES[:2])[0])


def test_eight_ranks_are_released_and_fit_again():
    require_gpus(8)

    def job():
        learn = learner(40, bs=1).to_distributed()
        with pytest.raises((torch.OutOfMemoryError, RankFailure), match="out of memory"):
            learn.fit(1, 0.1, callbacks=[reading(world_sum, run_out_of_memory)])
        learn.fit(1, 0.1)
        return weights(learn.model)

    for trained in launch(job, 8):
        close(trained, plain_loop(BATCHES[:2] + BATCHES)[0])


def test_an_error_does_not_spoil_the_update_that_the_gpus_are_still_making():
    def job():
        def lag(learn, state):  # the others' collectives wait for this GPU, while all hosts run ahead
            if state.iteration == 3:
                torch.cuda._sleep(3 * 10**9)

        def fail(learn, state):
            if state.iteration == 3:
                raise KeyError("after the fourth step")

        learn = learner(40).to_distributed()
        with pytest.raises((KeyError, RankFailure), match="after the fourth step"):
            learn.fit(1, 0.1, callbacks=[On(1, backward_begin=lag, batch_end=fail)])
        return weights(learn.model)

    for trained in launch(job, 2):
        close(trained, plain_loop(BATCHES[:4])[0])


def test_the_timeout_reaches_nccl():
    stuck = reading(world_sum, lambda: time.sleep(600))
    began = time.monotonic()
    with pytest.raises(RankFailure, match="Rank 0 was killed by SIGABRT.*NCCL.*times out"):
        launch(lambda: learner(40).to_distributed(timeout=2).fit(1, callbacks=[stuck]), 2)
    assert time.monotonic() - began < 30


def test_calls_share_one_group_of_gpus():
    def job():
        groups = []
        learn = learner(callbacks=[On(validate_begin=lambda learn, _: groups.append(learn.world.device_group))])
        learn.to_distributed().fit(1)
        learn.validate()
        return groups[0] is groups[1], dist.get_backend(groups[0]), rank_distrib()

    assert launch(job, 2) == [(True, "nccl", 0), (True, "nccl", 1)]


def started_by_hand(program):
    """Two ranks with no launcher, which would end the second when the first does."""
    place = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [start(sys.executable, program, RANK=rank, LOCAL_RANK=rank, **place) for rank in range(2)]


def test_all_ranks_of_a_job_exit_with_the_cause():
    program = script("""
from tests.devices.test_failures import in_third_backward, learner, run_out_of_memory
learner(40).to_distributed().fit(1, callbacks=[in_third_backward(run_out_of_memory)])
""")
    for rank in started_by_hand(program):
        assert "out of memory" in finish(rank, ok=False, timeout=60) and rank.returncode == 1


def test_a_rank_that_fails_with_a_collective_queued_still_exits():
    program = script("""
import time, torch, torch.distributed as dist
from learnlite import rank_distrib, setup_distrib
setup_distrib()
dist.all_reduce(x := torch.ones(1, device="cuda"))
x.item()
if rank_distrib() == 0:
    time.sleep(600)
dist.all_reduce(x)
raise KeyError("rank 1's fault")
""")
    ranks = started_by_hand(program)
    try:
        assert "rank 1's fault" in finish(ranks[1], ok=False, timeout=60)
        assert ranks[1].returncode == 1
    finally:
        ranks[0].kill()
        ranks[0].communicate()
