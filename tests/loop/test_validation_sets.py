"""Several validation sets."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from learnlite import DataBunch, SaveBest, accuracy, log, read_history
from tests.support import On, close, items, learner

pytestmark = pytest.mark.any_device
SETS = {"near": items(7, 1), "far": items(3, 2)}


def loaders(sets=SETS):
    return {name: DataLoader(data, 4) for name, data in sets.items()}


def test_each_set_has_its_own_columns_and_logged_values(everywhere):
    def job(spread):
        given = loaders()
        learn = spread(learner(valid=given, metrics=accuracy))
        note = On(loss_begin=lambda _, state: log("top", state.last_output[:, 0].mean()))
        learn.fit(1, 0.1, callbacks=[note, SaveBest("far_accuracy"), SaveBest("far_top", "max", name="top")])
        assert learn.data.valid_dls == given
        logged = learn.recorder.record.logged()
        tops = [logged[name].values[0] for name in ("valid_top", "far_top")]
        return learn.model.cpu(), read_history("tmp"), learn.validate(), tops

    for model, history, validated, tops in everywhere(job):
        with torch.no_grad():
            outputs = [(model(data.tensors[0]), data.tensors[1]) for data in SETS.values()]
        expected = [fn(*pair).item() for pair in outputs for fn in (F.cross_entropy, accuracy)]
        assert history.names == ["valid_loss", "near_accuracy", "far_loss", "far_accuracy"]
        close(history.metrics, [expected])
        close(validated, expected)
        close(tops, [output[:, 0].mean() for output, _ in outputs])


def test_valid_dl_stands_for_the_first_set():
    learn = learner()
    learn.data = DataBunch.create(items(8), SETS)
    assert len(learn.get_preds()[0]) == 7
    learn.data.valid_dl = DataLoader(items(5), 4)
    assert [len(loader.dataset) for loader in learn.data.valid_dls.values()] == [5, 3]


def test_a_change_to_a_later_set_makes_another_job(capsys):
    learner(valid=loaders()).fit(1, resume=True)
    learner(valid=loaders({**SETS, "far": items(3, 5)})).fit(1, resume=True)
    assert "validation data 'far'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((loaders(),), "train_dl must be one DataLoader"),
        ((loaders()["far"], SETS), r"valid_dl\['near'\] must be a DataLoader"),
        ((loaders()["far"], list(loaders().values())), "pass a dict"),
    ],
)
def test_loaders_in_another_form_are_refused(arguments, message):
    with pytest.raises(TypeError, match=message):
        DataBunch(*arguments)
