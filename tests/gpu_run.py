"""The pytest plugin behind `--device`: it provides the GPUs, and picks the tests that belong to the device."""

import os
import sys
import tempfile

import pytest
import torch

from tests import simcuda, support
from tests.simcuda.build import Unsupported, environment

MISSING = pytest.StashKey[str]()


def pytest_configure(config):
    support.DEVICE = os.environ["LEARNLITE_TEST_DEVICE"] = config.getoption("device")
    if support.DEVICE == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        scratch = tempfile.TemporaryDirectory(prefix="simcuda-", ignore_cleanup_errors=True)
        config.add_cleanup(scratch.cleanup)
        try:
            os.environ.update(environment(scratch.name))
        except Unsupported as error:
            config.stash[MISSING] = f"a GPU, or for simulated ones {error}"
            return
        simcuda.install()
    if library := os.environ.get("SIMCUDA_LIBRARY"):
        sys.path.append(os.path.dirname(library))  # ranks start with this process's path


def pytest_report_header(config):
    if support.DEVICE == "cuda" and MISSING not in config.stash:
        return f"GPUs: {torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return None


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        marks = {mark.name for mark in item.iter_markers()}
        if support.DEVICE == "cpu":
            return "gpu" not in marks
        return bool(marks & {"gpu", "any_device"}) and "cpu_only" not in marks

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test that starts more ranks than this machine has GPUs is skipped."""
    try:
        return (yield)
    except ValueError as error:
        if str(error).startswith("There is no GPU") and 0 < torch.cuda.device_count() < 8:
            pytest.skip("needs more GPUs")
        raise


def pytest_runtest_setup(item):
    support.require(MISSING not in item.config.stash, item.config.stash.get(MISSING, ""))
