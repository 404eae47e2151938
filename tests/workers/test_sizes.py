"""What large and many-part objects cost on their way to the ranks and back."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from torch import nn
from torchmetrics import SumMetric

from learnlite import Callback, WholeSet
from learnlite.workers.serialize import Deserializer, Serializer
from tests.support import items, learner

SERIES = np.arange(2**20, dtype=np.float32)  # 4 MB
VIEWS = {
    "sliding windows": (lambda: [sliding_window_view(SERIES, 32)], 1),
    "every third, backwards": (lambda: [sliding_window_view(SERIES, 32)[::-3]], 1),
    "of one column": (lambda: [sliding_window_view(SERIES.reshape(-1, 4)[:, 1], 32)], 1),
    "of a part": (lambda: [sliding_window_view(SERIES[: 2**18], 32)], 0.25),
    "a broadcast": (lambda: [np.broadcast_to(SERIES, (8, len(SERIES)))], 1),
    "a list of windows": (lambda: [SERIES[i : i + 2**16] for i in range(200)], 2),
    "a small slice": (lambda: [SERIES[:10]], 0),
    "columns first": (lambda: [SERIES.reshape(4, -1).T], 1),
    "beyond its base": (lambda: [as_strided(SERIES[:1], (2**18,), (8,))], 0.25),
    "a tensor's windows": (lambda: [torch.from_numpy(SERIES).unfold(0, 32, 1)], 1),
}


def sent(value):
    """`value` as a rank gets it, and the bytes that it took."""
    with open("work", "wb") as file:
        serializer = Serializer(file)
        serializer.dump(value)
        start = serializer.finish()
    return Deserializer("work", start, torch.device("cpu")).load(), os.path.getsize("work")


@pytest.mark.parametrize("make, times", VIEWS.values(), ids=VIEWS)
def test_views_take_the_size_of_what_they_show_or_of_the_array_behind_them(make, times):
    arrived, size = sent(views := make())
    assert all(np.array_equal(*pair) for pair in zip(arrived, views, strict=True))
    assert size < times * SERIES.nbytes + 20_000


def test_overlapping_windows_stay_read_only():
    assert not sent(sliding_window_view(SERIES, 32))[0].flags.writeable


def test_small_tensors_take_little_room_and_keep_their_aliases():
    small = [torch.full((4,), i) for i in range(1000)]
    (arrived, alias, empty), size = sent((small, small[0][2:], [torch.empty(0), torch.empty(0)]))
    assert torch.equal(torch.stack(arrived), torch.stack(small)) and size < 120 * len(small)
    alias += 1
    assert arrived[0].tolist() == [0, 0, 1, 1]
    assert empty[0].resize_(9).data_ptr() != empty[1].resize_(9).data_ptr()


class PeakGrowth(Callback):
    """By how many MB each rank's peak memory grows in a pass."""

    def peak(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    def on_validate_begin(self, **_):
        self.before = self.peak()

    def on_validate_end(self, **_):
        self.by_rank = self.learn.world.gather(self.peak() - self.before)


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's count of peak memory")
def test_only_rank_0_holds_all_predictions():
    model, megabytes = nn.Linear(4, 2**14).double(), 128
    learn = learner(8, 8 * megabytes, model=model, callbacks=[growth := PeakGrowth()]).to_distributed(nprocs=4)
    outputs, _ = learn.get_preds()
    assert torch.allclose(outputs, model(items(8 * megabytes, 1)[:][0]))
    assert growth.by_rank[0] < 2.4 * megabytes and max(growth.by_rank[1:]) < 0.6 * megabytes
    learn.metrics = [WholeSet(lambda outputs, targets: len(outputs))]
    assert learn.validate()[1] == len(outputs)
    assert growth.by_rank[0] < 2.4 * megabytes and max(growth.by_rank[1:]) < 0.6 * megabytes


def test_a_whole_set_metric_runs_as_in_one_process_and_all_ranks_get_its_value(launched):
    def total(outputs, targets):
        (metric := SumMetric()).update(targets)
        return metric.compute()  # which would wait for the other ranks if it saw them

    scores = launched(lambda spread: spread(learner(metrics=[WholeSet(total)]), timeout=20).validate()[1], 3)
    assert scores == [items(7, 1)[:][1].sum()] * 3
