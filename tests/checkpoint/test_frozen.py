"""Files without the frozen weights."""

from pathlib import Path

import pytest
import torch
from torch import nn

from learnlite import EMA, Checkpoint, RankFailure, SaveBest
from tests.checkpoint.test_checkpoint import kill_at
from tests.loop.test_optimizers import ScheduleFree
from tests.support import On, close, learner, net, raising, weights

pytestmark = pytest.mark.any_device
HEAD = ["2.weight", "2.bias"]


def with_frozen_body(model=None, **options):
    learn = learner(model=model, **options)
    return learn.split(learn.model[-1]).freeze()


def keys(path):
    return list(torch.load(path)["model"])


def test_only_the_head_and_the_buffers_are_saved_and_a_fresh_model_is_made_whole():
    learn, fresh = (with_frozen_body(net(nn.BatchNorm1d(5))) for _ in range(2))
    learn.fit(1, 0.1)
    path = learn.save("head", frozen=False)
    assert keys(path) == ["1.running_mean", "1.running_var", "1.num_batches_tracked", "3.weight", "3.bias"]
    assert fresh.load("head").validate() == learn.validate()


def test_other_frozen_weights_are_refused_and_nothing_is_loaded():
    with_frozen_body().save("head", frozen=False)
    other = with_frozen_body(net(seed=1))
    with pytest.raises(ValueError, match=r"head.pth was saved with frozen=False.* 0.weight, 0.bias\. Build"):
        other.load("head")
    close(other.model, net(seed=1), 0)


def test_only_a_file_that_lacks_weights_has_the_format_that_older_releases_refuse():
    paths = with_frozen_body().save("head", frozen=False), learner().save("all", frozen=False)
    assert [torch.load(path)["format_version"] for path in paths] == [3, 2]


def test_weights_that_were_trained_and_then_frozen_stay_also_after_a_load():
    learn = learner()
    learn.fit(1, 0.1)
    learn.split(learn.model[2]).freeze().save("first", with_opt=False, frozen=False)
    second = with_frozen_body().load("first")
    second.fit(1, 0.0)
    second.save("second", frozen=False)
    close(with_frozen_body().load("second").model, learn.model, 0)


def test_a_frozen_weight_that_changes_between_two_checkpoints_stays():
    change = On(epoch_begin=lambda learn, state: learn.model[0].bias.data.add_(state.epoch))
    with_frozen_body().fit(2, 0.1, callbacks=[change, Checkpoint(frozen=False)])
    first, *_, last = sorted(Path().rglob("*.pth"))
    assert (keys(first), keys(last)) == (HEAD, ["0.bias", *HEAD])


def test_tied_weights_and_a_frozen_loss_are_left_out_under_every_key():
    def tied():
        model = net(nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False))
        model[2].weight = model[1].weight
        loss_func = nn.CrossEntropyLoss()
        loss_func.teacher = net().requires_grad_(False)
        return with_frozen_body(model, loss_func=loss_func)

    content = torch.load(tied().save("head", frozen=False))
    assert list(content["model"]) == ["4.weight", "4.bias"] and not content["loss_func"]
    tied().load("head")


def test_an_optimizer_with_modes_keeps_no_copy_of_the_frozen_weights():
    learn = learner(opt_func=ScheduleFree)
    learn.model[0].requires_grad_(False)
    learn.fit(1, 0.1, callbacks=[Checkpoint(1, frozen=False)])
    paused = torch.load(min(Path().rglob("*.pth")))["fit"]["parts"]["modes 0"]["paused"]
    assert [each is not None for each in paused] == [False, False, True, True]


def test_ranks_resume_and_end_on_the_best_average():
    def job(path, frozen, *more):
        learn = with_frozen_body(path=path).to_distributed(nprocs=2)
        callbacks = [Checkpoint(2, frozen=frozen), SaveBest(load_at_end=True, frozen=frozen), EMA(0.5), *more]
        learn.fit(3, 0.1, callbacks=callbacks, resume=True)
        return weights(learn.model)

    with pytest.raises(RankFailure):
        job("small", False, kill_at(5))
    close(job("small", False), job("whole", True), 0)
    assert {tuple(keys(path)) for path in Path("small").rglob("*.pth")} == {tuple(HEAD)}


def test_a_resumed_fit_ends_on_a_best_from_before_it_unfroze_layers():
    def job(*more):
        unfreeze = On(epoch_begin=lambda learn, state: state.epoch == 2 and learn.unfreeze())
        best = SaveBest("train_loss", mode="max", load_at_end=True, frozen=False)
        learn = with_frozen_body()
        learn.fit(3, 0.1, callbacks=[best, unfreeze, Checkpoint(1), *more], resume=True)
        return learn.model

    crash = On(batch_begin=lambda _, state: state.epoch == 1 and raising(KeyError()))
    crash.changes_training = False
    with pytest.raises(KeyError):
        job(crash)
    (expected := with_frozen_body()).fit(1, 0.1)
    close(job(), expected.model, 0)


def test_a_resume_on_other_frozen_weights_is_refused():
    crash = On(batch_begin=lambda _, state: state.epoch and raising(KeyError()))
    with pytest.raises(KeyError):
        with_frozen_body().fit(2, 0.1, callbacks=[Checkpoint(frozen=False), crash])
    with pytest.raises(ValueError, match="step-0+6.pth was saved with frozen=False"):
        with_frozen_body(net(seed=1)).fit(2, 0.1, resume="run-001")
