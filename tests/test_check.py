"""`learnlite check`."""

import re
import sys
import time

import pytest
import torch

from learnlite import check
from learnlite.cli import main
from tests import support
from tests.support import free_port, run, torchrun

COMMAND = sys.executable, "-m", "learnlite"


@pytest.mark.any_device
def test_it_reports_versions_ranks_backend_and_step_time_within_a_minute(capsys):
    began = time.monotonic()
    assert main(["check"]) == 0
    assert time.monotonic() - began < 60
    report = capsys.readouterr().out
    ranks, backend = (2, "gloo") if support.DEVICE == "cpu" else (torch.cuda.device_count(), "nccl")
    assert f"torch {torch.__version__}" in report and f"backend     {backend}" in report
    assert len(re.findall(rf"^rank \d+ .*{support.DEVICE}", report, re.M)) == ranks
    assert re.search(r"^step +[\d.]+ ms", report, re.M) and report.endswith("All is well.\n")


def test_it_joins_a_launcher_and_reports_once():
    report = torchrun("-m", "learnlite", "check")
    assert report.count("launcher    torchrun, 2 rank(s)") == report.count("All is well.") == 1


def test_a_rank_that_never_comes_is_reported_with_a_remedy():
    place = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    report = run(*COMMAND, "check", "--timeout", 2, ok=False, **place)
    assert re.search("FAILED +the ranks start and meet\nThere was no answer in 2 s.*\nremedy .*MASTER_ADDR", report)


def test_a_half_set_launcher_is_reported(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    assert main(["check"]) == 1
    assert re.search("(?s)versions.*FAILED.*WORLD_SIZE is not set", capsys.readouterr().out)


def test_a_different_answer_fails(monkeypatch, capsys):
    make = check._learner
    monkeypatch.setattr(check, "_learner", lambda ranks, _, folder: make(ranks, check.BATCH, folder))
    monkeypatch.setattr(check, "_outcome", lambda learn: learn.model[0].weight.detach())
    assert main(["check"]) == 1
    assert re.search("FAILED +a fit equals one process's\n.*differ by", capsys.readouterr().out)


def test_the_help_lists_check_and_imports_no_torch():
    output = run(sys.executable, "-X", "importtime", *COMMAND[1:], "--help")
    assert "{show,plot,check}" in output and not re.search(r"\| +torch$", output, re.M)
