"""What is read from a loss that is a dict."""

from collections import OrderedDict

import pytest
import torch.nn.functional as F
from torch.utils.data import DataLoader

from learnlite import accuracy
from tests.support import close, items, learner

pytestmark = pytest.mark.any_device


def like_hugging_face(model, batch):
    output = OrderedDict(logits=model(batch["x"]))
    if "labels" in batch:
        output["loss"] = F.cross_entropy(output["logits"], batch["labels"])
    return output


def test_a_librarys_logits_serve_metrics_predictions_and_interpret():
    rows = [{"x": x, "labels": y} for x, y in items(9)]
    plain = learner(items(9), items(9), metrics=[accuracy])
    learn = learner(DataLoader(rows, 4), DataLoader(rows, 4), compute_loss=like_hugging_face, metrics=[accuracy])
    for each in plain, learn:
        each.fit(1, 0.1)
    close(learn.recorder.metrics, plain.recorder.metrics)
    close(learn.interpret().confusion_matrix(), plain.interpret().confusion_matrix())
    close(learn.get_preds(DataLoader([{"x": row["x"]} for row in rows], 4))[0], plain.get_preds()[0])
