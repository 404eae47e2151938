"""What large and many-part objects cost on their way to the ranks and back."""

import os

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from learnlite.workers.serialize import Deserializer, Serializer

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
