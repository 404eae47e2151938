import os
import subprocess
import sys
import tempfile

from .build import Unsupported, environment

with tempfile.TemporaryDirectory(prefix="simcuda-") as scratch:
    try:
        variables = environment(scratch)
    except Unsupported as error:
        sys.exit(f"Simulated GPUs need {error}.")
    sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, **variables}) if sys.argv[1:] else 0)
