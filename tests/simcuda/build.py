"""Compile device.cpp, once per version of it and of torch. This imports no torch."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
ROOT = SOURCE.parents[2]
SUPPORTED_TORCH = "2.13."  # the simulator stands on private interfaces


class Unsupported(Exception):
    """The message names what the simulator needs and this machine lacks."""


def environment(scratch):
    """The variables that give a process the GPUs when it imports torch. Collectives pass through `scratch`."""
    library = build()
    path = [library.parent, ROOT, os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in path if entry),
        "SIMCUDA_LIBRARY": str(library),
        "SIMCUDA_SCRATCH": str(scratch),
    }


def build():
    """The path of the library."""
    version = importlib.metadata.version("torch")
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    has_own_gpus = any((torch_folder / "lib").glob("libc10_*"))
    if sys.platform != "linux" or has_own_gpus or not version.startswith(SUPPORTED_TORCH):
        raise Unsupported(f"the CPU build of torch {SUPPORTED_TORCH}x for Linux (this is {version} on {sys.platform})")
    digest = hashlib.sha256(SOURCE.read_bytes() + version.encode()).hexdigest()[:12]
    library = ROOT / "build" / "simcuda" / digest / "libsimcuda.so"
    if not library.exists():
        _compile(library, torch_folder)
    return library


def _compile(library, torch_folder):
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        raise Unsupported("a C++ compiler, such as g++")
    # torch loads the entry points of this group from every distribution on the path.
    distribution = library.with_name("simcuda-0.dist-info")
    distribution.mkdir(parents=True, exist_ok=True)
    (distribution / "METADATA").write_text("Name: simcuda\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text("[torch.backends]\nsimcuda = tests.simcuda:install\n")
    unfinished = library.with_suffix(f".{os.getpid()}")
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include", f"-L{torch_folder}/lib"]
    subprocess.run([compiler, *options, SOURCE, "-o", unfinished, "-lc10", "-ltorch_cpu"], check=True)
    unfinished.replace(library)
