import pytest
import torch

from learnlite import launch, own_share
from learnlite.distributed.comm.world import joined
from tests.distributed.mirrored import mirrored
from tests.support import On, items, learner


def traffic_per_step(ranks):
    """The messages and bytes of a late step, with a stream and a callback that talks to the other ranks."""
    counts = []

    def talk(learn, _):
        world = learn.world
        assert world.sum(1) == ranks and world.any(True) and world.any_of([True] * 2000, "flags") == [True] * 2000
        counts.append((world.transport.group.messages, world.transport.group.bytes))

    with mirrored(learner(own_share([items(4)[:]] * 8), None, callbacks=[On(batch_end=talk)]), ranks) as learn:
        learn.fit(1, 0.01)
    return [after - before for before, after in zip(counts[5], counts[6])]


def test_a_step_on_1024_ranks_sends_twice_what_one_on_32_does():
    few, many = launch(lambda: [traffic_per_step(32), traffic_per_step(1024)], 1)[0]
    assert few[0] > 0 and many == [2 * each for each in few]


@pytest.mark.parametrize("ranks", [4, 7])
def test_every_rank_learns_which_one_is_out_of_step(ranks):
    def job(rank):
        errors = []
        with joined(torch.device("cpu"), False) as world:
            for odd_one in range(1, ranks):
                with pytest.raises(RuntimeError) as error:
                    world.gather("x" * 1000) if rank >= odd_one else world.any(True)
                errors.append(str(error.value))
            return errors, world.sum_numbers([0.1 * rank] * 30, "sums"), world.gather(rank), world.broadcast(rank, 3)

    first, *others = launch(job, ranks)
    assert all(other == first for other in others)
    errors, sums, gathered, sent = first
    for odd_one, error in enumerate(errors, 1):
        assert f"rank 0 waits for world.any, and rank {odd_one} for world.gather" in error
    assert sums == pytest.approx([0.1 * sum(range(ranks))] * 30)
    assert gathered == list(range(ranks)) and sent == 3
