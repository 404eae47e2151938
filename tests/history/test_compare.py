import argparse
import csv
import enum
import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from learnlite import Checkpoint, DistributedRecorder, accuracy, plot_metrics, plot_ranks, read_history
from learnlite.history.cli import main
from tests.support import ROOT, On, learner, raising


def recorded(lr=0.1, **options):
    learn = learner(metrics=[accuracy], callback_fns=DistributedRecorder, **options)
    learn.fit(2, lr)
    return learn.recorder.history


def legend(figure):
    return [text.get_text().partition(":  ")[0] for text in figure.legends[0].get_texts()]


def test_the_history_keeps_the_rate_decay_optimizer_settings_and_hparams():
    learn = learner(opt_func=partial(torch.optim.AdamW, betas=(0.8, 0.9)), hparams={"width": 5})
    learn.split(learn.model[2]).to_distributed(nprocs=2).fit_one_cycle(1, [0.01, 0.1], wd=0.5)
    for run in learn.recorder.history.run, read_history("tmp").run:
        assert (run["lr"], run["wd"], run["schedule"], run["hparams"]) == ([0.01, 0.1], 0.5, "OneCycle", {"width": 5})
        assert run["optimizer_settings"]["betas"] == [0.8, 0.9] and "fused" not in run["optimizer_settings"]


def test_odd_hparams_become_plain_values():
    @dataclass
    class Sizes:
        layers: tuple = (1, np.int64(2))

    given = {"out": Path("a/b"), "p": np.float32(0.5), "t": torch.ones(2), "limit": float("inf"), "sizes": Sizes()}
    given |= {"act": torch.nn.ReLU, "kind": enum.Enum("Kind", "A").A, "by_id": {1: {"b", "a"}}, "other": object()}
    recorded(hparams=argparse.Namespace(**given, dtype=torch.half))
    assert json.loads(Path("tmp/run.json").read_text(), parse_constant=pytest.fail)["hparams"] == {
        **{"out": "a/b", "p": 0.5, "t": [1.0, 1.0], "limit": "inf", "sizes": {"layers": [1, 2]}, "act": "ReLU"},
        **{"kind": "A", "by_id": {"1": ["a", "b"]}, "other": "object", "dtype": "torch.float16"},
    }


def test_hparams_that_are_no_settings_are_refused_at_once():
    endless = {}
    endless["again"] = endless
    for bad, message in ([1], "must be a dict"), ({"x": np.ones(10**5)}, r"\['x'\] has more"), (endless, "itself"):
        with pytest.raises((TypeError, ValueError), match=message):
            learner(hparams=bad)


def test_other_hparams_resume_the_same_job():
    learner(hparams={"started": 1}).fit(1, 0.1, callbacks=[Checkpoint()])
    trained = On(batch_end=lambda *_: pytest.fail("It trained again."))
    trained.changes_training = False
    learner(hparams={"started": 2}).fit(1, 0.1, callbacks=[trained], resume=True)


def test_runs_are_labelled_by_what_differs():
    shared = {"data": "digits", "net": {"depth": 2}}
    runs = [recorded(lr, hparams={**shared, "learning_rate": lr}, seed=None) for lr in (0.1, 0.2, 0.2)]
    runs.append(recorded(0.1, hparams={**shared, "learning_rate": 0.1, "net": {"depth": 3}}, seed=None))
    expected = [
        "lr=0.1, net.depth=2",
        "lr=0.2, net.depth=2, run 1",
        "lr=0.2, net.depth=2, run 2",
        "lr=0.1, net.depth=3",
    ]
    assert legend(plot_metrics(runs)) == expected
    assert legend(plot_metrics(["tmp/run-002", "tmp/run-003"])) == ["run-002", "run-003"]
    assert legend(plot_metrics("tmp", earlier=True, labels=list("abca"))) == list("abca")
    with pytest.raises(ValueError, match=r"1 label\(s\) for 4 run"):
        plot_metrics(runs, labels="abcd")


def test_a_fit_by_steps_differs_from_one_by_epochs():
    (learn := learner()).fit(steps=3, lr=0.1)
    assert legend(plot_metrics([recorded(), learn.recorder.history])) == ["epochs=2", "steps=3"]


def test_an_hparam_is_not_mixed_with_a_setting_of_the_same_name():
    runs = [recorded(hparams={"momentum": momentum}) for momentum in (0.9, 0.5)]  # SGD's is 0.9 in both
    assert legend(plot_metrics(runs)) == ["hparams.momentum=0.9", "hparams.momentum=0.5"]


def test_twenty_runs_have_a_line_of_their_own_and_no_legend_covers_a_curve():
    one = recorded()
    runs = [replace(one, run={**one.run, "lr": i, "status": "failed"}, losses=one.losses + i) for i in range(20)]
    runs[3].losses *= 1e30
    several = plot_metrics(runs)
    assert len({(line.get_color(), line.get_linestyle()) for line in several.axes[0].lines}) == 20
    assert several.axes[0].get_ylim()[1] < 100 and not several.get_suptitle()
    assert several.legends[0].get_texts()[0].get_text().endswith("(failed)")
    for figure in several, plot_metrics("tmp"), plot_ranks("tmp"):
        figure.draw_without_rendering()
        for each in filter(None, [*figure.legends, *(ax.get_legend() for ax in figure.axes)]):
            box = each.get_window_extent().padded(-1)
            assert not any(box.overlaps(ax.bbox) for ax in figure.axes) and figure.bbox.contains(*box.p0)


def test_the_one_run_that_learns_stays_in_the_panel():
    one = recorded()
    runs = [replace(one, metrics=np.full((2, 2), score)) for score in (0.001, 0.001, 0.001, 0.9)]
    assert plot_metrics(runs).axes[2].get_ylim()[1] >= 0.9


def test_show_tables_a_folders_runs(capsys):
    good = recorded(0.1, hparams={"note": "=1+1", "shift": -1})
    with pytest.raises(ZeroDivisionError):
        recorded(0.2, callbacks=[On(batch_begin=lambda *_: raising(ZeroDivisionError()))])
    assert main(["show", "tmp", "--all", "--csv"]) == 0
    first, second = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [first[key] for key in ("run", "lr", "note", "shift", "status")] == [
        "run-001",
        "0.1",
        "'=1+1",
        "-1",
        "finished",
    ]
    assert float(first["best valid_loss"]) == good["valid_loss"].min() and "model" not in first
    assert (second["best accuracy"], second["status"]) == ("nan", "failed")
    assert main(["show", "tmp", str(ROOT / "tests/data/format-1/tmp")]) == 0
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["status", "failed", "failed"]
