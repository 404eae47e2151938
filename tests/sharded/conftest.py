import pytest
import torch

from learnlite.distributed.trainer import SHARDS_FROM


def pytest_runtest_setup():
    if torch.__version__ < f"{SHARDS_FROM}.0a0":
        pytest.skip(f"shard needs torch {SHARDS_FROM}")
