import csv
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import Dataset

from learnlite import HistoryError, RankFailure, accuracy, plot_metrics, plot_ranks, read_history, read_metrics
from learnlite.history.cli import main
from learnlite.history.files import TIMINGS, GrowingArray
from learnlite.history.write import RankWriter, claimed
from tests.support import ROOT, On, close, items, learner, run

STORED = ROOT / "tests/data/format-1/tmp"


def write_run(folder, losses, epochs=1, names=("valid_loss", "accuracy"), run_id="a"):
    """A run made of the given losses per rank."""
    run = {"run_id": run_id, "world_size": len(losses), "names": list(names), "status": "finished"}
    with claimed(folder := Path(folder).absolute(), run):
        for rank, own in enumerate(losses):
            scores, timings = np.arange(epochs * len(names)) + 1.0, np.ones((epochs, len(TIMINGS)))
            timings[:, 0] = np.arange(1, epochs + 1) * len(own) // max(1, epochs)
            share = 1 / len(losses)
            tables = {"losses": own, "weights": np.full(len(own), share), "lrs": np.ones(len(own)), "metrics": scores}
            tables |= {"metric_weights": np.full(len(scores), share), "timings": timings.ravel()}
            tables["batch_weights"] = np.ones(len(own))
            tables["positions"] = np.column_stack([np.arange(epochs), timings[:, 0]])
            RankWriter(folder, run, rank).write(tables, "finished")
    return folder


def test_files_hold_each_ranks_own_values_and_earlier_runs_move_aside():
    learn = learner(metrics=[accuracy])
    learn.to_distributed(nprocs=3).fit(2, 0.1)
    first = learn.recorder.losses
    learn.to_distributed(nprocs=2).fit(1, 0.1)
    close(read_metrics("tmp/run-001", 3)[0], first)
    losses, metrics = read_metrics("tmp", 2, reduce=False)
    assert [x.shape for x in losses + metrics] == [(1, 3)] * 2 + [(1, 1, 2)] * 2
    close(np.load("tmp/losses_1.npy"), losses[1][0], 0)
    close((4 * losses[0][0, 2] + 3 * losses[1][0, 2]) / 7, learn.recorder.losses[2])
    assert not Path("tmp/losses_2.npy").exists()


def test_a_second_live_job_is_refused():
    with claimed(Path("tmp").absolute(), {"run_id": "live"}):
        for ranks in None, 2:
            with pytest.raises(HistoryError, match="cache_dir"):
                learner().to_distributed(nprocs=ranks).fit(1)
    assert json.loads(Path("tmp/run.json").read_text()) == {"run_id": "live"}


def test_a_running_or_killed_job_reads_as_unfinished():
    def look_then_die(learn, state):
        if state.iteration == 4:
            assert not read_history("tmp").finished and len(read_history("tmp").losses) == 3
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RankFailure):
        learner(callbacks=[On(rank=1, batch_end=look_then_die)]).to_distributed(nprocs=2).fit(3)
    with pytest.warns(UserWarning, match="unfinished"):
        losses, metrics = read_metrics("tmp")
    assert losses.shape == (3,) and metrics.shape == (1, 1)


@pytest.mark.parametrize(
    ("options", "validated"),
    [
        ({}, True),
        ({"valid": None, "metrics": [accuracy]}, False),
        ({"callbacks": [On(batch_end=lambda *_: {"stop_training": True, "skip_validate": True})]}, False),
        ({"callbacks": [On(batch_begin=lambda *_: {"stop_training": True, "skip_validate": True})]}, False),
        ({"loss_func": lambda o, t: o.sum() * np.inf}, False),
    ],
)
def test_odd_runs_still_merge_and_plot(options, validated):
    learn = learner(**options).to_distributed(nprocs=2)
    learn.fit(1)
    assert np.isfinite(read_metrics("tmp")[1][0, 0]) == validated
    recorder = learn.recorder
    for figure in (
        plot_metrics("tmp"),
        plot_ranks("tmp"),
        recorder.plot_losses(),
        recorder.plot_metrics(),
        recorder.plot_lr(),
    ):
        assert figure._repr_png_().startswith(b"\x89PNG")


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: truncate(Path("run/losses_1.npy")), "losses_1.npy is damaged or truncated"),
        (lambda: truncate(Path("run/run.json")), "run.json is damaged"),
        (lambda: shutil.copy("other/losses_1.npy", "run"), "losses_1.npy.*another run"),
        (lambda: shutil.copy("other/rank_1.json", "run"), "rank_1.json.*another run"),
        (lambda: shutil.copy("other/losses_2.npy", "run"), "losses_2.npy belongs to another run"),
        (lambda: [path.unlink() for path in Path("run").glob("*_1.*")], "Rank 1 is missing"),
        (lambda: Path("run/run.json").write_text('{"format_version": 4}'), "run.json has the newer format version 4"),
        (lambda: [path.unlink() for path in Path("run").iterdir()], "run holds no history"),
        (lambda: read_metrics("run", 3), "n_gpus is 3.*run.json.*2 rank"),
    ],
)
def test_damage_is_named(damage, message):
    write_run("run", np.ones((2, 5)))
    write_run("other", np.zeros((3, 5)), run_id="b")
    with pytest.raises(HistoryError, match=message):
        damage()
        read_metrics("run")


def test_a_fastai_v1_folder_is_merged_by_plain_mean():
    for rank in range(2):
        np.save(f"losses_{rank}.npy", np.full(4, rank, np.float32))
        np.save(f"metrics_{rank}.npy", np.full((2, 2), 3.0 * rank))
    losses, metrics = read_metrics(".", 2)
    assert losses.tolist() == [0.5] * 4 and metrics.tolist() == [[1.5, 1.5]] * 2
    assert len(plot_metrics(".").axes) == 2


def test_a_folder_of_format_1_still_reads():
    history = read_history(STORED)
    learn = learner(bs=8, metrics=[accuracy])
    learn.fit(3, 0.1)
    close(history.losses, learn.recorder.losses[:8])
    close(history["accuracy"], np.ravel(learn.recorder.metrics[:2]))
    frame = history.to_pandas()
    assert list(frame) == learn.recorder.names and len(history.to_pandas(per_rank=True)) == 4


def test_paths_and_names_stay_as_typed(monkeypatch, capsys):
    monkeypatch.setenv("HOME", os.getcwd())
    names = ["valid_loss", "$x_1$", "=1+1", "$\\bad{$", "<b>"]
    write_run("é $a_$ _run", np.ones((2, 4)), 2, names)
    write_run("_other", np.ones((1, 4)))
    assert "&lt;b&gt;" in read_history("~/é $a_$ _run")._repr_html_()
    figure = plot_metrics(["~/é $a_$ _run", "_other"])
    figure.savefig("plot.png")
    assert [ax.get_title() for ax in figure.axes[1:6]] == names
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["world_size=2:  7", "world_size=1"]
    figure = plot_metrics({"é $a_$ _run": "~/é $a_$ _run", "_other": "_other"})
    figure.savefig("plot.png")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["é $a_$ _run:  7", "_other"]
    assert main(["show", "~/é $a_$ _run", "--csv"]) == 0
    assert next(csv.reader(capsys.readouterr().out.splitlines()))[3:5] == ["$x_1$", "'=1+1"]


def test_a_spike_among_millions_is_drawn():
    losses = np.ones((1, 3_000_000))
    losses[0, 1_234_567] = 50
    raw = plot_metrics(write_run("run", losses, 1000)).axes[0].lines[0]
    assert len(raw.get_xdata()) < 5000 and raw.get_xdata()[np.argmax(raw.get_ydata())] == 1_234_567


def test_appending_leaves_earlier_rows_alone():
    file = GrowingArray(Path("x.npy"), (2,))
    file.append(np.ones((9, 2)))
    np.load("x.npy", mmap_mode="r+")[0] = 7  # a rewrite would undo this
    file.append(np.ones((100_000, 2)))
    assert np.load("x.npy").shape == (100_009, 2) and np.load("x.npy")[0, 0] == 7


class SlowOnRank1(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, i):
        time.sleep(0.05 * (os.environ["RANK"] == "1"))
        return items(16)[i]


def test_timings_point_at_the_slow_rank(everywhere):
    everywhere(lambda spread: spread(learner(SlowOnRank1(), None)).fit(1))
    fast, slow = (rank.timings for rank in read_history("tmp").ranks)
    assert slow["data_wait"] >= 0.4 > fast["data_wait"] and fast["rank_wait"] > slow["rank_wait"]
    assert fast["items"] == slow["items"] == 8 and 0 < slow["items_per_second"] <= 20


def test_the_command_line(capsys):
    check = "import sys; from learnlite.history.cli import main; code = main(sys.argv[1:]); "
    loaded = "assert not {'torch', %s} & set(sys.modules); sys.exit(code)"
    assert (
        len(json.loads(run(sys.executable, "-c", check + loaded % "'matplotlib'", "show", STORED, "--json"))["epochs"])
        == 2
    )
    run(sys.executable, "-c", check + loaded % "", "plot", STORED, "-o", "plot.svg", DISPLAY=None)
    assert "accuracy" in Path("plot.svg").read_text()
    assert "unfinished (failed)" in run(sys.executable, "-m", "learnlite", "show", STORED)
    for arguments in (
        ["show", "nowhere"],
        ["plot", str(STORED), "-o", "plot.xyz"],
        ["plot", str(STORED), "-o", "no/p.png"],
    ):
        assert main(arguments) == 1 and len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize("ranks", [None, 2])
def test_an_epochs_train_loss_is_weighted_as_its_batches_were(ranks, capsys):
    learn = learner(19, silent=False).to_distributed(nprocs=ranks)
    learn.fit(1, 0.0)
    x, y = items(19).tensors
    whole = learn.loss_func(learn.model(x), y).item()
    assert f"{whole:.6f}" in capsys.readouterr().out
    close([learn.recorder.history["train_loss"], read_history("tmp")["train_loss"]], [[whole]] * 2)
    assert main(["show", "tmp"]) == 0 and f"{whole:.6f}" in capsys.readouterr().out


def test_a_batch_without_a_counted_target_is_left_out_of_train_loss():
    data = items(12)
    data.tensors[1][4:9] = -100
    (learn := learner(data)).fit(1, 0.0)
    close(learn.recorder.history["train_loss"], [learn.loss_func(learn.model(data.tensors[0]), data.tensors[1]).item()])


def test_a_folder_of_format_1_keeps_its_plain_mean():
    history = read_history(STORED)
    close(history["train_loss"], history.losses[:6].reshape(2, 3).mean(1))


def test_a_folder_of_format_2_still_reads():
    history = read_history(ROOT / "tests/data/format-2/tmp")
    (learn := learner(bs=8, metrics=[accuracy])).fit(3, 0.1)
    close(history["train_loss"], learn.recorder.history["train_loss"])
    close(history.metrics, learn.recorder.history.metrics)
