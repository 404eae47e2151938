"""What ranks take over from their caller."""

import sys

import pytest
import torch

from learnlite import launch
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
