"""Loaders and streams that do more than torch's own."""

from torch.utils.data import DataLoader

from tests.support import close, items, learner, plain_loop


class Doubling(DataLoader):
    def _get_iterator(self):
        return ((2 * x, y) for x, y in super()._get_iterator())


def test_a_loaders_own_iterator_is_kept(everywhere):
    def job(spread):
        spread(learn := learner(Doubling(items(23), 4))).fit(2, 0.1)
        return learn.model

    close(everywhere(job)[0], plain_loop(Doubling(items(23), 8), epochs=2)[0])
