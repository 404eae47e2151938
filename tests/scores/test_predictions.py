"""Predictions: on outputs that are a list with an entry per item, as in detection, and on batches without labels."""

import pytest
import torch
from torch.utils.data import DataLoader

from learnlite import WholeSet
from learnlite.data.batches import join_rows
from tests.support import close, items, learner, net


def images(boxes):
    return [(torch.full((n, 4), float(i)), {"labels": torch.full((n,), i)}) for i, n in enumerate(boxes)]


def collate(some):
    return tuple(zip(*some))


def detect(model, batch):
    return model[0].bias.sum(), [{"boxes": image} for image in batch[0]], batch[1]


@pytest.mark.parametrize("boxes", [[1, 2, 3, 4], [2, 2, 2, 2], [0, 3, 0, 1, 2]], ids=str)
def test_each_image_keeps_its_entry(everywhere, boxes):
    data = images(boxes)

    def job(spread):
        learn = spread(learner(compute_loss=detect))
        backwards = DataLoader(data, 2, sampler=range(len(data))[::-1], collate_fn=collate)
        return learn.get_preds(backwards), learn.get_preds(list(DataLoader(data, 2, collate_fn=collate)))

    for found, targets in everywhere(job)[0]:
        torch.testing.assert_close(found, [{"boxes": image} for image, _ in data])
        torch.testing.assert_close(targets, [target for _, target in data])


def test_a_whole_set_metric_gets_an_entry_per_image():
    def boxes_of_the_last(found, targets):
        return len(found[4]["boxes"]) + 10 * len(targets)

    loader = DataLoader(images([1, 2, 3, 4, 7]), 2, collate_fn=collate)
    learn = learner(valid=loader, compute_loss=detect, metrics=[WholeSet(boxes_of_the_last)])
    assert learn.to_distributed(nprocs=2).validate()[1] == 57


@pytest.mark.parametrize("second", [torch.ones(2, 3), torch.ones(5, 3), torch.ones(2), torch.ones(()), None], ids=str)
def test_two_outputs_of_batches_of_two_stay_two_columns(second):
    joined = join_rows([(torch.zeros(2, 3), second)] * 3, None, [2] * 3)
    assert len(joined) == 2 and joined[0].shape == (6, 3)


@pytest.mark.parametrize(
    "entries", [[[1], [], [2, 3], [4]], [torch.ones(n) for n in (2, 2, 3, 1)], [0.5, 1.0, 1.5, 2.0]]
)
def test_lists_per_item_are_joined_beside_columns(entries):
    batches = [{"found": entries[i : i + 2], "scores": torch.zeros(2)} for i in (0, 2)]
    torch.testing.assert_close(join_rows(batches, None, [2, 2]), {"found": entries, "scores": torch.zeros(4)})


def test_forward_predicts_on_batches_without_labels(everywhere):
    x = items(7).tensors[0]

    def job(spread):
        learn = spread(learner(compute_loss=lambda model, batch: model(batch["x"]).sum() * batch["labels"]))
        loader = DataLoader([{"x": row} for row in x], 2)
        with pytest.raises(KeyError) as raised:
            learn.get_preds(loader, local=True)
        assert "forward=" in raised.value.__notes__[0]
        return learn.get_preds(loader, forward=lambda model, batch: model(batch["x"]))

    for outputs, targets in everywhere(job):
        close(outputs, net()(x).detach())
        assert targets is None


@pytest.mark.parametrize(("quiet", "shown"), [(0, True), (60, False)])
def test_only_a_long_pass_shows_a_bar(monkeypatch, capsys, quiet, shown):
    monkeypatch.setattr("learnlite.callbacks.progress.QUIET_SECONDS", quiet)
    monkeypatch.setattr("learnlite.callbacks.screen.on_terminal", lambda: True)
    learner(silent=False).get_preds()
    assert ("predicting" in capsys.readouterr().out) == shown
