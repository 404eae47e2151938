"""Simulated GPUs for a CPU build of torch. docs/gpus.md says what they model; their speed means nothing.

`python -m tests.simcuda COMMAND …` runs a command on them, with all the processes that it starts.
"""

import os


def install():
    """Give this process the GPUs. torch calls this at the end of its import, through the build's entry point."""
    import torch

    if hasattr(torch.ops.simcuda, "on_host"):
        return
    torch.ops.load_library(os.environ["SIMCUDA_LIBRARY"])
    from . import cuda_only, kernels, nccl, runtime

    for part in runtime, kernels, cuda_only, nccl:
        part.install()
