"""The user's data pipeline is kept."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
    random_split,
)

from learnlite import Accumulate, own_share, rank_distrib
from tests.support import On, Seen, close, items, learner, plain_loop, weights


class Numbers(Dataset):
    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        return torch.full((4,), float(i)).double(), i % 3


class Stream(IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return (Numbers(0)[i] for i in self.order())


def dealt(spread, loader, epochs=1, **options):
    """The item numbers of each rank's batch, step by step."""
    spread(learner(loader, None, callbacks=[seen := Seen()], **options)).fit(epochs, 0.01)
    return [[x[:, 0].long().tolist() for x, _ in step] for step in seen.steps]


def flat(steps):
    return [i for step in steps for batch in step for i in batch]


class OwnShuffle:
    """Unseeded, and with no length."""

    def __init__(self):
        self.random = random.Random()

    def __iter__(self):
        return iter(self.random.sample(range(20), 20))


def test_samplers_make_one_shared_draw(everywhere):
    def job(spread):
        samplers = WeightedRandomSampler([0] * 18 + [1, 1], 20), SubsetRandomSampler([2, 3, 5, 7, 11]), OwnShuffle()
        return [flat(dealt(spread, DataLoader(Numbers(20), 3, sampler=sampler))) for sampler in samplers]

    weighted, subset, own = everywhere(job)[0]
    assert len(weighted) == 20 and set(weighted) == {18, 19}
    assert sorted(subset) == [2, 3, 5, 7, 11]
    assert sorted(own) == list(range(20)) != own


def test_a_loaders_own_generator_gives_the_plain_loops_order(everywhere):
    def loader(bs):
        return DataLoader(items(23), bs, shuffle=True, generator=torch.Generator().manual_seed(3))

    def job(spread):
        learn = spread(learner(loader(4)))
        learn.fit(1, 0.1)
        learn.fit(1, 0.1)
        return weights(learn.model)

    close(everywhere(job)[0], plain_loop(loader(8), epochs=2)[0])


class Sizes:
    def __init__(self, *sizes):
        self.sizes = sizes

    def __iter__(self):
        return (batch.tolist() for batch in torch.arange(sum(self.sizes)).split(self.sizes))


def test_a_batch_samplers_batches_are_dealt_as_they_are(everywhere):
    steps = everywhere(lambda spread: dealt(spread, DataLoader(Numbers(6), batch_sampler=Sizes(1, 3, 2))))[0]
    assert steps == [[[0], [1, 2, 3]], [[4, 5]]]


def test_a_distributed_sampler_is_not_sharded_twice(everywhere):
    def job(spread):
        samplers = [DistributedSampler(Numbers(11), 2, rank_distrib(), shuffle) for shuffle in (False, True)]
        return [flat(dealt(spread, DataLoader(Numbers(11), 2, sampler=sampler), 2)) for sampler in samplers]

    ordered, shuffled = everywhere(job)[0]
    assert ordered == list(range(11)) * 2
    assert sorted(shuffled[:11]) == sorted(shuffled[11:]) == list(range(11)) and shuffled[:11] != shuffled[11:]


class InBulk(Numbers):
    offset = 0

    def __getitems__(self, indices):
        return [self[i + self.offset] for i in indices]


def shift(_):
    get_worker_info().dataset.offset = 100


def backwards(rows):
    return torch.utils.data.default_collate(rows[::-1])


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_loader_options_are_kept(everywhere):
    def job(spread):
        options = {"num_workers": 1, "persistent_workers": True, "pin_memory": True}
        ready = [(torch.full((2, 4), float(i)).double(), torch.zeros(2).long()) for i in range(3)]
        return (
            dealt(spread, DataLoader(InBulk(4), 2, collate_fn=backwards, worker_init_fn=shift, **options), 2),
            dealt(spread, DataLoader(ready, batch_size=None)),
            dealt(spread, Doubling(Numbers(4), 2)),
        )

    assert everywhere(job)[0] == ([[[101, 100], [103, 102]]] * 2, [[[0, 0], [1, 1]], [[2, 2]]], [[[0, 2], [4, 6]]])


def test_streams_give_each_value_once(everywhere):
    def job(spread):
        orders = (lambda: range(10), lambda: random.sample(range(10), 10), lambda: torch.randperm(10).tolist())
        plain = [flat(dealt(spread, DataLoader(Stream(order), 2))) for order in orders]
        return plain, flat(dealt(spread, DataLoader(Stream(orders[0]), 2, drop_last=True)))

    (ordered, *shuffled), dropping = everywhere(job)[0]
    assert ordered == sorted(shuffled[0]) == sorted(shuffled[1]) == list(range(10)) and ordered not in shuffled
    assert dropping == list(range(8))


def test_accumulation_closes_at_a_streams_end(everywhere):
    def job(spread):
        learn = spread(learner(Stream(lambda: range(10)), None, 2, callbacks=[Accumulate(2)]))
        learn.fit(2, 0.1)
        return weights(learn.model)

    close(everywhere(job)[0], plain_loop(DataLoader(Numbers(10), 8), epochs=2)[0])


def test_a_stream_that_shards_itself_is_refused(everywhere):
    with pytest.raises(ValueError, match="shards itself by rank.*own_share"):
        everywhere(lambda spread: dealt(spread, DataLoader(Stream(lambda: range(rank_distrib(), 10, 2)), 2)))


@pytest.mark.parametrize("first", [3, 0])
def test_marked_streams_of_unequal_length(everywhere, first):
    def job(spread):
        stream = Stream(lambda: range(10, 20) if rank_distrib() else range(2 * first))
        learn = spread(learner(own_share(DataLoader(stream, 2)), None, callbacks=[seen := Seen()]))
        learn.fit(1, 0.01)
        return weights(learn.model), seen.global_batches()

    trained, batches = everywhere(job)[0]
    assert sorted(torch.cat([x[:, 0] for x, _ in batches]).tolist()) == [*range(2 * first), *range(10, 20)]
    assert len(batches) == 5
    close(trained, plain_loop(batches, lr=0.01)[0])


class Rows(Dataset):
    """Tokens 0..95 in four rows; item `i` is the next three of row `i % 4`."""

    def __len__(self):
        return 32

    def __getitem__(self, i):
        return torch.arange(96).view(4, 8, 3)[i % 4, i // 4], 0


class Continuing(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.resets = self.checked = 0

    def reset(self):
        self.last, self.resets = None, self.resets + 1

    def forward(self, tokens):
        if self.last is not None:
            assert torch.equal(tokens[:, 0], self.last + 1)
            self.checked += 1
        self.last = tokens[:, -1]
        return super().forward(tokens / 96)


def test_language_model_rows_continue_on_their_rank(everywhere):
    def job(spread):
        reach = On(train_begin=lambda learn, _: learn.model.reset())
        learn = spread(learner(Rows(), Rows(), 2, Continuing(), callbacks=[reach]))
        learn.fit(2, 0.01)
        return learn.model.resets, learn.model.checked

    assert set(everywhere(job)) == {(1 + 4, 4 * 7)}


class Noise(Numbers):
    def __getitem__(self, i):
        return torch.tensor([torch.rand(()), np.random.rand(), random.random(), 0]).double(), 0


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_draw_different_numbers_and_a_rerun_the_same(everywhere, workers):
    def job(spread):
        runs = []
        for _ in range(2):
            masks = On(epoch_end=lambda learn, _: learn.masks.append(learn.world.gather(torch.rand(()).item())))
            learn = spread(
                learner(DataLoader(Noise(8), 2, num_workers=workers), None, callbacks=[seen := Seen(), masks])
            )
            learn.masks = []
            learn.fit(2, 0.1)
            runs.append(
                torch.cat([x[:, :3] for x, _ in seen.global_batches()]).flatten().tolist() + sum(learn.masks, [])
            )
        return runs, (torch.rand(()).item(), np.random.rand(), random.random())

    results = everywhere(job)
    first, second = results[0][0]
    assert first == second and len(set(first)) == len(first) == 52
    assert results[0][1] == results[-1][1]


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (lambda rank: DataLoader(items(8 + rank), 2), "length of the dataset: 8 on rank 0, 9 on rank 1"),
        (
            lambda rank: DataLoader(random_split(items(9), [6, 3], torch.Generator().manual_seed(rank))[0], 2),
            "random_split",
        ),
        (lambda rank: DataLoader(items(8), 2, sampler=list(range(rank, 8, 2))), "gives each rank other items"),
    ],
)
def test_ranks_with_different_data_are_refused_unless_marked(launched, loader, message):
    def job(spread):
        with pytest.raises(ValueError, match=f"{message}.*own_share"):
            spread(learner(loader(rank_distrib()))).fit(1)
        learn = spread(learner(own_share(loader(rank_distrib()))))
        learn.fit(1)
        return len(learn.recorder.losses)

    assert launched(job) == [len(loader(1))] * 2


@pytest.mark.parametrize(("n", "message"), [(0, "empty"), (7, r"7 items.*\(8\).*drop_last=False")])
def test_too_few_items_are_refused(everywhere, n, message):
    with pytest.raises(ValueError, match=message):
        everywhere(lambda spread: spread(learner(DataLoader(items(n), 4, drop_last=True))).fit(1))


def test_a_replaced_loader_loses_its_workers():
    def replace(learn, _):
        learn.data.train_dl = DataLoader(Numbers(4), 2, num_workers=1, persistent_workers=True)

    alive, before = [], set(multiprocessing.active_children())
    count = lambda *_: alive.append(len(set(multiprocessing.active_children()) - before))
    learner(valid=None, callbacks=[On(epoch_begin=replace, epoch_end=count)]).fit(3)
    assert alive == [1, 1, 1]


def test_a_callback_may_replace_the_loader(everywhere):
    def job(spread):
        smaller = DataLoader(Numbers(4), 2)
        swap = On(epoch_end=lambda learn, _: setattr(learn.data, "train_dl", smaller))
        spread(learner(Numbers(2), None, 1, callbacks=[seen := Seen(), swap])).fit(2, 0.01)
        return [len(y) for _, y in seen.global_batches()]

    assert everywhere(job)[0] == [2, 4]
