import csv
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from learnlite import (
    Accumulate,
    Checkpoint,
    DistributedRecorder,
    HistoryError,
    RankFailure,
    accuracy,
    log,
    plot_metrics,
    plot_ranks,
    read_history,
)
from learnlite.history.cli import main
from learnlite.history.write import RankWriter
from tests.history.test_history import write_run
from tests.stored_jobs import logging_job
from tests.support import ROOT, On, close, learner, raising

STORED = ROOT / "tests/data/format-3/tmp"
ODD = "=../$\\bad{$ é"


def same(one, other):
    assert list(one) == list(other) and list(one.logged) == list(other.logged)
    for name in *set(one) - {"time"}, "epoch", "step":
        close(one[name], other[name])
    for name in one.logged:
        close(one.logged[name], other.logged[name])


def test_the_files_hold_what_the_recorder_does_and_a_folder_of_format_3_still_reads():
    history = logging_job().recorder.history
    assert history["step"].tolist() == [2, 4, 5] and history["epoch"].tolist() == [0, 1, 1]
    assert history.logged["late"][0].tolist() == [3, 4] and len(history.logged["valid_inputs"][1]) == 3
    assert list(history.to_pandas())[0] == list(read_history("tmp").to_pandas(per_rank=True))[1] == "step"
    same(read_history("tmp"), history)
    same(read_history(STORED), history)


def test_a_resumed_run_has_each_logged_value_once():
    failing = On(batch_end=lambda _, state: state.iteration == 3 and raising(OSError("stop")))
    failing.changes_training = False
    with pytest.raises(OSError, match="stop"):
        logging_job(Checkpoint(1), failing)
    logging_job(Checkpoint(1), resume=True)
    same(read_history("tmp"), read_history(STORED))


def test_steps_are_updates_and_logged_steps_are_batches():
    learn = learner(24, callbacks=[Accumulate(2), On(batch_end=lambda *_: log("one", 1))])
    learn.fit(steps=3, lr=0.1, callbacks=[DistributedRecorder(learn)])
    history = read_history("tmp")
    assert history["step"].tolist() == [3] and history.logged["one"][0].tolist() == list(range(6))


def test_a_value_from_the_last_hook_reaches_the_files():
    learner(callbacks=[On(train_end=lambda *_: log("size", 7))], callback_fns=DistributedRecorder).fit(1)
    assert read_history("tmp").finished and read_history("tmp").logged["size"][1].tolist() == [7]


def test_a_job_killed_before_its_first_row_reads_shows_and_plots(capsys):
    def log_then_die(learn, state):
        log(ODD, state.iteration)
        if state.iteration == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    learn = learner(metrics=[accuracy], callbacks=[Checkpoint(2), On(rank=1, batch_begin=log_then_die)])
    with pytest.raises(RankFailure):
        learn.to_distributed(nprocs=2).fit(steps=99)
    history = read_history("tmp")
    assert (len(history.losses), len(history.metrics), history.logged[ODD][1].tolist()) == (2, 0, [0, 1])
    for figure in plot_metrics("tmp"), plot_metrics(["tmp", STORED]), plot_ranks("tmp"):
        figure.draw_without_rendering()
    assert main(["show", "tmp"]) == 0 and ODD in capsys.readouterr().out
    assert main(["show", "tmp", "--csv", "--logged", "*"]) == 0
    assert list(csv.reader(capsys.readouterr().out.splitlines()))[1:] == [
        [f"'{ODD}", "0", "0.0"],
        [f"'{ODD}", "1", "1.0"],
    ]


def test_a_folder_reads_at_each_stage_of_a_change_of_columns():
    write_run("run", np.ones((1, 4)), epochs=0)
    run = {**json.loads(Path("run/run.json").read_text()), "status": "running"}
    writer = RankWriter(Path("run"), run, 0)
    row = {"timings": np.ones(6), "positions": [0, 1]}
    writer.write({"metrics": [np.nan] * 2, "metric_weights": [0] * 2, **row}, "running")
    writer.rename_scores(names := ["valid_loss", "a", "b"])
    assert read_history("run").metrics.shape == (0, 2)
    writer.write({"metrics": [1, 2, 3], "metric_weights": [1] * 3}, "running")
    assert read_history("run").metrics.shape == (0, 2)
    Path("run/run.json").write_text(json.dumps({**run, "names": names}))
    assert read_history("run")["b"].tolist() == [3]


@pytest.mark.parametrize("name", ["logged_0.npy", "positions_0.npy"])
def test_a_changed_value_is_noticed(name):
    shutil.copytree(STORED, "run")
    np.load(f"run/{name}", mmap_mode="r+")[0, -1] += 1
    with pytest.raises(HistoryError, match=name):
        read_history("run")


def test_training_and_validation_share_a_panel_and_rows_go_by_step():
    panels = {ax.get_title(): ax for ax in plot_metrics(STORED).axes}
    assert [text.get_text() for text in panels["inputs"].get_legend().get_texts()] == ["training", "validation"]
    assert panels["accuracy"].get_xlabel() == "step" and panels["accuracy"].lines[0].get_xdata().tolist() == [2, 4, 5]
    assert "valid_inputs" not in panels


def test_of_many_logged_values_a_plot_draws_twelve_or_those_picked():
    history = read_history(STORED)
    history.logged = {f"norm/{i}": history.logged["inputs"] for i in range(40)}
    figure = plot_metrics(history)
    assert len(figure.axes) == 3 + 12 and "28 more" in figure.get_suptitle()
    assert [ax.get_title() for ax in plot_metrics(history, logged="norm/*9").axes[2:-1]] == [
        f"norm/{i}" for i in (9, 19, 29, 39)
    ]
    with pytest.raises(ValueError, match="Nothing was logged as 'nrom'"):
        plot_metrics(history, logged="nrom")
