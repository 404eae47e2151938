"""A model that gives losses in training and detections in eval mode."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Metric

from learnlite import EarlyStopping, SaveBest
from tests.support import close, items, learner

pytestmark = pytest.mark.any_device


class Detector(nn.Linear):
    def forward(self, images, targets=None):
        boxes = super().forward(torch.stack(images))
        if not self.training:
            return [{"boxes": box[None]} for box in boxes]
        return {"box": (boxes - torch.cat([each["boxes"] for each in targets])).square().mean()}


class OrderedError(Metric):
    """It keeps an entry per image, as mean average precision does, and shows if they come in another order."""

    def __init__(self):
        super().__init__()
        self.add_state("errors", [], dist_reduce_fx=None)

    def update(self, found, targets):
        self.errors += [(a["boxes"] - b["boxes"]).abs().sum() for a, b in zip(found, targets, strict=True)]

    def compute(self):
        return {"error": sum(place * error for place, error in enumerate(self.errors)), "table": torch.zeros(2)}


def detection():
    def loader(n):
        data = [(x, {"boxes": x.flip(0)[None]}) for x, _ in items(n)]
        return DataLoader(data, 2, collate_fn=lambda batch: tuple(map(list, zip(*batch))))

    model = Detector(4, 4).double()
    return learner(loader(8), loader(9), model=model, compute_loss=lambda m, batch: m(*batch), metrics=OrderedError())


def test_a_detector_is_validated_by_its_metrics(everywhere):
    def job(spread):
        learn = spread(detection())
        learn.fit(1, 0.1, callbacks=SaveBest("error"))
        return learn.recorder.history.columns, learn.get_preds()

    for columns, (found, targets) in everywhere(job):
        metric = OrderedError()
        metric.update(found, targets)
        assert list(columns)[2:-1] == ["valid_loss", "error"] and math.isnan(columns["valid_loss"][0])
        close(columns["error"][0], metric.compute()["error"])


def test_its_missing_loss_cannot_be_monitored():
    with pytest.raises(ValueError, match="monitor a metric in place of valid_loss"):
        detection().fit(2, callbacks=EarlyStopping())
