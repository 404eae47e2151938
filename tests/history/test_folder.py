"""Whose files are whose in a history folder, on awkward file systems too."""

import errno
import fcntl
import json
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from learnlite import HistoryError, launch, rank_distrib, read_history
from learnlite.history import locks, write
from tests.support import ROOT, On, close, learner, raising


def no_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def test_the_users_files_are_left_alone_and_do_not_spoil_reading():
    Path("tmp").mkdir()
    mine = [Path("tmp", name) for name in ("metrics_2024.npy", "rank_7.json", "run-001")]
    for path in mine:
        path.write_text("mine")
    learn = learner().to_distributed()
    learn.fit(1)
    learn.fit(2)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert [len(read_history(folder).metrics) for folder in ("tmp/run-002", "tmp")] == [1, 2]


@pytest.mark.parametrize("name", ["run.json", "losses_0.npy", "rank_0.json"])
def test_a_users_file_under_a_needed_name_is_refused(name):
    Path("tmp").mkdir()
    Path("tmp", name).write_text('{"run_id": "mine"}')
    with pytest.raises(HistoryError, match=f"{name} is in the way.*cache_dir"):
        learner().to_distributed().fit(1)
    assert Path("tmp", name).read_text() == '{"run_id": "mine"}'


def test_a_run_with_a_damaged_description_still_moves_aside():
    shutil.copytree(ROOT / "tests/data/format-1/tmp", "tmp")
    Path("tmp/run.json").write_text("{")
    learner().to_distributed().fit(1)
    assert Path("tmp/run-001/losses_1.npy").exists() and read_history("tmp").finished


def test_fits_work_without_locks():
    def job():
        fcntl.lockf = no_locks
        learn = learner().to_distributed()
        learn.fit(1, resume=True)
        learn.fit(2, resume=True)

    launch(job, 2)
    assert [len(read_history(folder).metrics) for folder in ("tmp/run-001", "tmp")] == [1, 2]


def test_without_locks_a_second_live_job_is_refused(monkeypatch):
    def second():
        fcntl.lockf = no_locks
        with pytest.raises(HistoryError, match="Another job"):
            learner().to_distributed().fit(1)
        return "refused"

    monkeypatch.setattr(fcntl, "lockf", no_locks)
    Path("tmp").mkdir()
    with locks.locked(Path("tmp")):
        assert launch(second, 1) == ["refused"]


@pytest.mark.parametrize("alive", [True, False])
def test_without_locks_a_holder_on_another_host_lives_while_it_beats(monkeypatch, alive):
    monkeypatch.setattr(fcntl, "lockf", no_locks)
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.1)
    Path(".lock").write_text("00000000-1 0 theirs")
    beat = threading.Timer(0.1, Path(".lock").write_text, [f"00000000-1 {int(alive)} theirs"])
    beat.start()
    try:
        with locks.locked(Path()):
            taken = True
    except locks.Busy:
        taken = False
    beat.join()
    assert taken != alive


@pytest.mark.parametrize("locks_work", [True, False])
def test_ranks_with_cached_lookups_share_the_folder(locks_work):
    def job():
        if rank_distrib():  # it keeps seeing what was there before
            write.current_run = lambda _: {"run_id": "earlier"}
        if not locks_work:
            fcntl.lockf = no_locks
        learn = learner().to_distributed()
        learn.fit(1)
        learn.fit(2)
        return learn.recorder.losses

    close(launch(job, 3)[0], read_history("tmp").losses)
    assert len(read_history("tmp/run-001").ranks) == 3


def test_a_failed_fit_frees_the_folder():
    with pytest.raises(OSError, match="crash"):
        learner(callbacks=[On(batch_end=lambda *_: raising(OSError("crash")))]).to_distributed().fit(1)
    learner().to_distributed().fit(1)
    assert read_history("tmp").finished


def mistype(content, draw):
    key = draw.choice(list(content))
    if isinstance(content[key], dict) and draw.random() < 0.8:
        mistype(content[key], draw)
    else:
        content[key] = draw.choice([None, "x", -1, 1.5, [], [1], {}, True, 10**30])


def test_any_damage_is_harmless_or_an_error_that_names_the_file():
    shutil.copytree(ROOT / "tests/data/format-2/tmp", "tmp")
    draw, whole, noticed = random.Random(0), read_history("tmp"), 0
    for _ in range(600):
        path = draw.choice(sorted(Path("tmp").iterdir()))
        raw = bytearray(before := path.read_bytes())
        if draw.random() < 0.5:
            raw[draw.randrange(len(raw))] ^= 1 << draw.randrange(8)
            path.write_bytes(raw)
        elif path.suffix == ".json":
            mistype(content := json.loads(raw), draw)
            path.write_text(json.dumps(content))
        else:
            np.save(path, draw.choice([np.array("x"), np.float64(1), np.ones((3, 2, 2)), np.ones(9, np.float32)]))
        try:
            history = read_history("tmp")
        except HistoryError as error:
            assert path.name in str(error)
            noticed += 1
        else:
            close(history.losses, whole.losses, 0)
            assert "batches" in repr(history)
        path.write_bytes(before)
    assert noticed > 400
