"""What ranks take over from their caller."""

import logging
import sys

import pytest
import torch

from learnlite import launch, rank_distrib
from tests.support import run, script

PRECISION = """
import torch
from learnlite import launch

def read():
    b = torch.backends
    return [x.fp32_precision for x in (b, b.cudnn, b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul)]

for setting in (
    'torch.backends.fp32_precision = "tf32"',
    'torch.backends.cudnn.conv.fp32_precision = "ieee"',
    'torch.backends.fp32_precision = "none"; torch.backends.cuda.matmul.fp32_precision = "tf32"',
    'torch.set_float32_matmul_precision("medium")',
    'torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False',
):
    exec(setting)
    print(launch(read, 1) == [read()])
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only the older switches")
def test_ranks_take_over_the_precision_however_it_was_set():
    assert run(sys.executable, script(PRECISION)).split()[-5:] == ["True"] * 5


def test_a_function_may_name_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert launch(lambda: torch.backends.cudnn.benchmark, 2) == [True, True]


def test_records_reach_the_callers_handlers_at_the_callers_levels(caplog):
    def job():
        logging.getLogger("job").debug("hidden")
        logging.getLogger("job").info("step %d of rank %s", 1, rank_distrib(), extra={"callback": lambda: None})

    with caplog.at_level(logging.INFO):
        launch(job, 2)
    assert sorted((each.rank, each.getMessage()) for each in caplog.records) == [
        (rank, f"step 1 of rank {rank}") for rank in range(2)
    ]


def test_a_logger_that_does_not_propagate_gets_its_record_once_with_the_traceback(caplog, monkeypatch):
    def job():
        try:
            raise KeyError("lost")
        except KeyError:
            logging.getLogger("library.part").exception("failed")

    monkeypatch.setattr(logging.getLogger("library"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("library"), "handlers", [caplog.handler])
    launch(job, 1)
    assert len(caplog.records) == 1 and "KeyError: 'lost'" in caplog.text
