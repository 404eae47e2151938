"""Whether a higher score is better is known, or asked."""

from functools import partial

import pytest
import torch.nn.functional as F
from torch.optim.lr_scheduler import ReduceLROnPlateau

from learnlite import EarlyStopping, SaveBest, Schedule, plot_metrics
from learnlite.history.names import higher_is_better
from tests.support import On, learner


def recon(output, target):
    return F.cross_entropy(output, target)


def fitness(output, target):
    return -F.cross_entropy(output, target)


fitness.higher_is_better = True


@pytest.mark.parametrize(
    ("higher", "names"),
    [
        (True, "distill_accuracy top_k_accuracy acc_top5 f1_score roc_auc_score mIoU accuracy_2 recall@10"),
        (False, "valid_loss error_rate dice_loss ece lpips rmse mae perplexity mean_squared_error cross_entropy"),
        (None, "recon lambda neg_mean_squared_error accuracy_drop error_map loss_ratio entropy score"),
    ],
)
def test_a_name_tells_the_direction_only_when_it_is_sure(higher, names):
    assert {name: higher_is_better(name) for name in names.split()} == dict.fromkeys(names.split(), higher)


@pytest.mark.parametrize("tracker", [SaveBest, EarlyStopping, partial(Schedule, ReduceLROnPlateau)])
def test_an_unknown_direction_is_asked_for_before_training(tracker):
    begun = []
    with pytest.raises(ValueError, match='higher recon.*mode="min"'):
        learner(metrics=[recon]).fit(
            1, callbacks=[tracker(monitor="recon"), On(batch_begin=lambda *_: begun.append(1))]
        )
    assert not begun


def test_a_given_or_declared_direction_is_followed():
    learn = learner(valid=23, metrics=[recon, fitness]).to_distributed(nprocs=2)
    learn.fit(3, 0.1, callbacks=[low := SaveBest("recon", "min"), high := EarlyStopping("fitness", patience=9)])
    assert low.best == -high.best == min(row[0] for row in learn.recorder.metrics)


@pytest.mark.parametrize(("options", "last_rate"), [({}, 0.01), ({"mode": "min"}, 0.001)])
def test_a_plateau_follows_the_scores_direction_unless_it_has_its_own(options, last_rate):
    learn = learner(valid=None, metrics=[fitness])
    learn.data.valid_dl = learn.data.train_dl
    learn.fit(3, 0.01, callbacks=[Schedule(partial(ReduceLROnPlateau, patience=0, **options), monitor="fitness")])
    assert learn.recorder.lrs[-1] == pytest.approx(last_rate)


def test_plots_mark_only_a_best_that_they_know():
    learner(metrics=[recon, fitness]).to_distributed(nprocs=2).fit(2)
    starred = {ax.get_title() for ax in plot_metrics("tmp").axes if any(line.get_marker() == "*" for line in ax.lines)}
    assert starred == {"fitness"}
