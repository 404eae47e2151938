"""What is read from a loss that is a dict."""

from collections import OrderedDict

import pytest
import torch.nn.functional as F
from torch.utils.data import DataLoader

from learnlite import accuracy, launch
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


@pytest.mark.parametrize("name", ["total_loss", "Loss", "acc"])
def test_an_entry_that_is_no_term_is_not_added_to_the_loss(name):
    def loss_func(output, target):
        return {"ce": F.cross_entropy(output, target), name: accuracy(output, target)}

    with pytest.raises(ValueError, match=f"'{name}' does not look like a term"):
        learner(loss_func=loss_func).fit(1)


def test_a_term_may_be_named_after_a_score():
    learn = learner(loss_func=lambda output, target: {"ce": F.cross_entropy(output, target), "dice": output.mean()})
    learn.fit(1)
    logged = learn.recorder.history.logged
    close(logged["ce"][1] + logged["dice"][1], learn.recorder.losses)


def test_a_term_that_some_ranks_lack_is_logged_as_by_one_process():
    def job(reduction, ranks):
        def compute_loss(model, batch):
            output, target = model(batch[0]), batch[1]
            terms = {"ce": F.cross_entropy(output, target, reduction=reduction)}
            if (rare := target == 0).any():
                terms["rare"] = getattr(output[rare].square(), reduction)()
            return terms

        learn = learner(24, 24, bs=4 // ranks, compute_loss=compute_loss)
        if ranks > 1:
            learn.to_distributed()
        learn.fit(1, 0.1)
        return [value for name in ("rare", "valid_rare") for value in learn.recorder.history.logged[name][1]]

    ranks = launch(lambda: [job(reduction, 2) for reduction in ("mean", "sum")], 2)[0]
    for reduction, values in zip(("mean", "sum"), ranks):
        close(values, job(reduction, 1))
