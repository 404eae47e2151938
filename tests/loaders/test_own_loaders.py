"""Loaders and streams that do more than torch's own."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.support import close, items, learner, plain_loop


class Doubling(DataLoader):
    def _get_iterator(self):
        return ((2 * x, y) for x, y in super()._get_iterator())


def test_a_loaders_own_iterator_is_kept(everywhere):
    def job(spread):
        spread(learn := learner(Doubling(items(23), 4))).fit(2, 0.1)
        return learn.model

    close(everywhere(job)[0], plain_loop(Doubling(items(23), 8), epochs=2)[0])


class Rotating(IterableDataset):
    """As some libraries' streams do, it reorders its files after epoch 0 even when it is not shuffled."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((torch.full((4,), (i + 4 * self.epoch) % 12.0).double(), 0) for i in range(12))


@pytest.mark.parametrize("trained_on", [False, True])
def test_predictions_after_a_fit_keep_a_streams_order(everywhere, trained_on):
    def job(spread):
        compute_loss = lambda model, batch: (model(batch[0]).mean(), batch[0][:, 0], batch[1])
        learn = spread(learner(Rotating(), None, compute_loss=compute_loss))
        learn.fit(2)
        return learn.get_preds(learn.data.train_dl if trained_on else DataLoader(Rotating(), 4))[0].tolist()

    assert everywhere(job)[0] == list(range(12))
