"""Installed libraries are imported once, in the template, wherever a fork is as good as a fresh import."""

import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

from learnlite import launch
from learnlite.workers import template

pytestmark = pytest.mark.skipif(not template.FORKS, reason="each rank is a fresh interpreter")
HEAD = "import os, sys\nIMPORTER = os.getpid()\ndef imported_here(): return IMPORTER == os.getpid()\n"


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """`install(name, text)` writes and imports a module, by default among the installed ones."""
    root = tmp_path_factory.mktemp("libraries")

    def write(name, text="", folder="site-packages"):
        (root / folder).mkdir(exist_ok=True)
        (root / folder / f"{name}.py").write_text(HEAD + text)
        patch.syspath_prepend(root / folder)
        return importlib.import_module(name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        yield write


def test_ranks_import_the_users_module_but_not_the_library_behind_it(install):
    install("behind")
    own = install("own", "import behind\ndef both(): return imported_here(), behind.imported_here()", "project")
    assert launch(own.both, 2) == [(True, False)] * 2


def test_an_import_inside_a_function_is_paid_by_one_call_only(install):
    def job():
        import inside

        return inside.imported_here()

    install("inside")
    assert [launch(job, 1), launch(job, 1)] == [[True], [False]]


def test_each_rank_has_its_own_random_numbers_and_lightnings_rank(install):
    text = """
import random, numpy as np
generators = random.Random(), np.random.RandomState(), np.random.default_rng()
def rank_zero_only(): pass
rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))
def look(): return imported_here(), rank_zero_only.rank, *[each.random() for each in generators]
"""
    here, ranks, *draws = zip(*launch(install("stateful", text).look, 2))
    assert here == (False, False) and ranks == (0, 1) and [len(set(each)) for each in draws] == [2, 2, 2]


def test_a_stream_that_a_library_keeps_reaches_the_caller(install, capfd):
    talker = install("talker", "print('importing')\ndef talk(stream=sys.stdout): print('working', file=stream)")
    capfd.readouterr()
    launch(talker.talk, 1)
    assert capfd.readouterr().out == "working\n"


def test_an_edited_or_reloaded_library_is_seen(install, monkeypatch):
    changing = install("changing", "def value(): return 'old'")
    assert launch(changing.value, 1) == ["old"]
    Path(changing.__file__).write_text("import os\nFLAVOUR = os.getenv('FLAVOUR')\ndef value(): return FLAVOUR")
    assert launch(changing.value, 1) == [None]
    monkeypatch.setenv("FLAVOUR", "new")
    assert launch(importlib.reload(changing).value, 1) == ["new"]


@pytest.mark.parametrize(
    "name, text",
    [
        ("threaded", "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"),
        ("opening", "file = open(os.devnull)"),
        ("ranked", "RANK = os.environ.get('RANK')"),
    ],
    ids=["a thread", "an open file", "the rank"],
)
def test_a_library_that_a_fork_would_break_is_left_to_the_ranks(install, name, text):
    library = install(name, text)
    assert launch(library.imported_here, 1) == [True]
    kept = launch(os.getppid, 1)
    assert launch(lambda: library.imported_here() and os.getppid(), 1) == kept


@pytest.mark.gpu
def test_no_import_starts_the_driver_before_a_fork(install):
    asking = install("asking", "import torch\nassert torch.cuda.is_available()")
    starting = install("starting", "import torch\ntorch.cuda.get_device_capability()")

    def job():
        return asking.imported_here(), starting.imported_here(), torch.ones(1).cuda().item()

    assert launch(job, 2) == [(False, True, 1.0)] * 2
