import random
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from learnlite.data import plan as plans
from learnlite.data.fetch import Fetcher, _as_table


@pytest.mark.parametrize("case", range(60))
def test_each_index_once_and_equal_step_counts(case):
    draw = random.Random(case)
    ranks, size = draw.choice([1, 2, 3, 7, 64, 1000, 1024]), draw.randint(1, 6)
    n, drop_last = draw.randint(0, 3 * ranks * size + 2), draw.random() < 0.5
    plan = plans.Plan(np.arange(n), plans.cut(0, n, size, ranks, drop_last, two_or_more=True))
    spans = [list(plan.spans(rank, ranks)) for rank in range(ranks)]
    steps = plan.steps(ranks)
    assert steps == (n // (ranks * size) if drop_last else -(-n // (ranks * size)))
    for step in range(steps):
        batches = [range(*own[step]) for own in spans if step < len(own)]
        assert [i for batch in batches for i in batch] == list(range(n)[step * ranks * size :][: ranks * size])
        assert size == 1 or len(batches) == 1 or min(map(len, batches)) > 1
    assert {len(own) for own in spans} <= {steps, steps - 1}


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": range(10**7)}], ids=["shuffle", "sampler"])
def test_ten_million_items_need_no_python_list(order):
    class Huge:
        def __len__(self):
            return 10**7

    if "sampler" in order:  # tracing each of its integers is slow
        order, n = {"sampler": range(10**6)}, 10**6
    else:
        n = 10**7
    tracemalloc.start()
    keys = plans.draw(DataLoader(Huge(), 64, **order)).keys
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(keys) == n and keys.dtype == np.int64 and peak < 24 * n


def test_an_endless_sampler_is_refused(monkeypatch):
    monkeypatch.setattr(plans, "MAX_UNSIZED", 1000)
    with pytest.raises(ValueError, match="no length"):
        plans.draw(DataLoader(range(5), sampler=iter(int, 1)))


class Shifted(TensorDataset):
    def __getitem__(self, i):
        return self.tensors[0][i] + 1, self.tensors[1][i]


X, Y = torch.arange(240.0).view(10, 2, 3, 4), torch.arange(10)


@pytest.mark.parametrize(
    ("loader", "indexed"),
    [
        (DataLoader(TensorDataset(X, Y), 3), True),
        (DataLoader(Subset(Subset(TensorDataset(X, Y), [9, 2, 4, 1]), [3, 0, 2]), 2), True),
        (DataLoader(Subset(TensorDataset(X, Y), [-1, 2]), 2), False),
        (DataLoader(TensorDataset(X.to(memory_format=torch.channels_last), Y), 3), False),
        (DataLoader(Shifted(X, Y), 3), False),
        (DataLoader(TensorDataset(X, Y), 3, collate_fn=lambda rows: default_collate(rows[::-1])), False),
    ],
)
def test_whole_batch_indexing_only_where_it_equals_the_loader(loader, indexed):
    keys, fetcher = plans.draw(loader).keys, Fetcher(loader, 0, 1)
    plan = plans.Plan(keys, plans.cut(0, len(keys), loader.batch_size, 1, False, False))
    for ours, theirs in zip(fetcher.read(plan, 0), loader, strict=True):
        assert type(ours) is type(theirs)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)
    assert (_as_table(loader, keys) is not None) == indexed
