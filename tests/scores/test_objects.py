"""Metrics that keep a state, and are not from torchmetrics."""

import pytest
import torch

from learnlite import accuracy
from tests.support import close, learner

pytestmark = pytest.mark.any_device


class Hits:
    def reset(self):
        self.hits = []

    def update(self, output, target):
        self.hits.append(output.argmax(1) == target)

    def compute(self):
        return torch.cat(self.hits).double().mean()


class MergingHits(Hits):
    def merge_state(self, others):
        self.hits += [hits for other in others for hits in other.hits]


def test_ranks_merge_an_object_by_its_merge_state():
    _, merged, expected = learner(valid=23, metrics=[MergingHits(), accuracy]).to_distributed(nprocs=2).validate()
    close(merged, expected)


def test_one_that_cannot_merge_serves_one_process_and_is_refused_on_ranks():
    learn = learner(metrics=[Hits(), accuracy])
    close(*learn.validate()[1:])
    with pytest.raises(TypeError, match="hits would score one rank's items only"):
        learn.to_distributed(nprocs=2).fit(1)
    assert learn.epochs_seen == 0


def test_a_class_in_place_of_an_object_is_refused():
    with pytest.raises(TypeError, match=r"Pass an object of it: Hits\("):
        learner(metrics=[Hits]).fit(1)


def test_an_object_that_gives_a_table_is_refused_before_the_first_update():
    class Table(Hits):
        def compute(self):
            return torch.cat(self.hits)

    learn = learner(metrics=[Table()])
    with pytest.raises(ValueError, match="table must give one number"):
        learn.fit(1)
    close(learn.model, learner().model, 0)
