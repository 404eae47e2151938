"""Metrics that give dicts, and what can be monitored."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score, MulticlassHammingDistance

from learnlite import Checkpoint, EarlyStopping, WholeSet, accuracy, log, read_history
from tests.support import On, close, items, learner, raising

pytestmark = pytest.mark.any_device


def several(output, target):
    return {
        "hits": (output.argmax(-1) == target).sum(),
        "size": output.abs().mean(),
        "root": output.square().mean().sqrt(),
    }


def extremes(output, target):
    return {"highest": output.max(), "lowest": output.min()}


def collection():
    return MetricCollection([MulticlassAccuracy(3), MulticlassF1Score(3), MulticlassHammingDistance(3)], prefix="m_")


def test_each_key_is_a_column_with_its_value_on_the_whole_set(everywhere):
    def job(spread):
        learn = spread(learner(valid=7, metrics=[several, accuracy, WholeSet(extremes), collection()]))
        learn.fit(1, 0.1)
        return learn.model.cpu(), read_history("tmp").columns, learn.validate()

    x, y = items(7, 1).tensors
    for model, columns, validated in everywhere(job):
        with torch.no_grad():
            output = model(x)
        expected = {"valid_loss": F.cross_entropy(output, y), **several(output, y), "accuracy": accuracy(output, y)}
        expected |= {**extremes(output, y), **collection()(output, y)}
        assert list(columns)[2:-1] == list(expected)
        close([columns[name][0] for name in expected], list(map(float, expected.values())), 1e-7)
        close(validated, list(map(float, expected.values())), 1e-7)


def test_a_dict_of_metrics_names_the_columns():
    learn = learner(metrics={"right": accuracy, "output": WholeSet(extremes)})
    learn.fit(1)
    assert learn.recorder.score_names == ["valid_loss", "right", "output_highest", "output_lowest"]


def test_columns_survive_a_resume():
    def job(path, failing):
        fail = On(batch_end=lambda _, state: state.iteration == failing and raising(KeyError()))
        fail.changes_training = False
        learn = learner(metrics=[WholeSet(extremes), accuracy], path=path)
        learn.fit(2, 0.1, callbacks=[Checkpoint(), fail], resume=True)
        return learn.recorder.score_names, learn.recorder.metrics

    with pytest.raises(KeyError):
        job("cut", 8)
    assert job("cut", None) == job("whole", None) == job("whole", None)


def with_term(output, target):
    return {"fit": F.cross_entropy(output, target), "size": output.square().mean()}


@pytest.mark.parametrize("name", ["size", "highest", "valid_size", "custom", "m_MulticlassHammingDistance"])
def test_keys_and_logged_values_can_be_monitored(name):
    learn = learner(loss_func=with_term, metrics=[several, WholeSet(extremes), collection()])
    tracker = EarlyStopping(name, "auto" if name.startswith("m_") else "min", patience=9)
    own = [On(validate_end=lambda _, state: log("custom", -state.epoch))] if name == "custom" else []
    learn.fit(3, 0.1, callbacks=[tracker, *own])
    logged = {name: series.values for name, series in learn.recorder.record.logged().items()}
    assert tracker.best == min({**logged, **learn.recorder.history.columns}[name])


@pytest.mark.parametrize("name", ["sise", "valid_siz", "highest_loss"])
def test_a_misspelt_score_is_refused_before_the_first_update(name):
    learn = learner(loss_func=with_term, metrics=[several, WholeSet(extremes), collection()])
    with pytest.raises(ValueError, match=f"no score '{name}' to monitor. Did you mean"):
        learn.fit(1, callbacks=EarlyStopping(name, "min"))
    assert not learn.recorder.losses


def test_keys_that_depend_on_the_batch_are_refused():
    def by_class(output, target):
        return {f"class {k}": output[target == k].mean() for k in target.unique().tolist()}

    with pytest.raises(ValueError, match="wrap the function in WholeSet"):
        learner(valid=20, bs=2, metrics=by_class).validate()


def test_each_set_has_the_keys_that_the_metric_gave_on_it():
    def of_classes(*classes):
        return DataLoader([(x, y) for x, y in items(20) if y in classes], 4)

    per_class = WholeSet(lambda _, target: {f"class{c}": c for c in target.unique().tolist()})
    learn = learner(valid={"a": of_classes(0, 1), "b": of_classes(1, 2)}, metrics=[per_class])
    learn.fit(1)
    scores = dict(zip(learn.recorder.score_names[1:], learn.recorder.metrics[0]))
    del scores["b_loss"]
    assert scores == {"a_class0": 0, "a_class1": 1, "b_class1": 1, "b_class2": 2}


def test_a_value_that_only_validation_logs_can_be_monitored():
    def compute_loss(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        return loss if model.training else {"loss": loss, "psnr": -loss}

    learn = learner(compute_loss=compute_loss)
    learn.fit(1, callbacks=(tracker := EarlyStopping("valid_psnr")))
    close(tracker.best, -learn.recorder.val_losses[0])
