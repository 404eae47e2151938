"""The program that the template process runs: import torch once, then fork a rank at each request."""

import gc
import importlib
import os
import pickle
import signal
import sys
from contextlib import suppress


def main() -> None:
    """Serve the parent's requests, and end when it does."""
    requests = sys.stdin.buffer
    answers = open(pickle.load(requests), "wb", buffering=0)  # noqa: SIM115
    gc.disable()  # before the heavy imports, which it would only slow down
    from ..base.torch_private import PRELOADED
    from . import rank

    for module in PRELOADED, "learnlite.learner":
        importlib.import_module(module)
    gc.freeze()  # the collector would otherwise touch, and so copy, every page in every rank
    gc.enable()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # ranks may still be saving
    with suppress(EOFError, BrokenPipeError):
        while True:
            number, action, argument = pickle.load(requests)
            if action == "poll":
                answer = _exit_code(argument)
            else:
                answer = os.fork()
                if answer == 0:
                    answers.close()
                    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                    os.setsid()
                    rank.serve(argument)
            answers.write(pickle.dumps((number, answer)))
    os._exit(0)


def _exit_code(pid: int) -> int | None:
    """None while the rank lives."""
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None
