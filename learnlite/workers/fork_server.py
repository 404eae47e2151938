"""The program that the template process runs: import torch and the libraries once, and fork a rank at each request."""

import gc
import importlib
import os
import pickle
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection


def main() -> None:
    """Serve the parent's requests, and end when it does."""
    requests = sys.stdin.buffer
    answers = Connection(pickle.load(requests), readable=False)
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
                answer: object = _exit_code(argument)
            elif action == "import":
                answer = _import(*argument)
            else:
                answer = os.fork()
                if answer == 0:
                    answers.close()
                    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                    os.setsid()
                    rank.serve(argument)
            answers.send((number, answer))
    os._exit(0)


def _import(modules: list[str], folder: str, path: list[str], variables: dict[str, str]) -> dict[str, str] | None:
    """The files of all modules that were new to this process; None if that has left it unfit to fork."""
    from . import libraries, preload, rank

    os.chdir(folder)
    sys.path[:] = path
    importlib.invalidate_caches()
    os.environ.clear()
    os.environ.update(variables)
    before = set(sys.modules)
    gc.disable()
    with redirect_stdout(rank.STDOUT), redirect_stderr(rank.STDERR):  # a library may keep them, as for its log
        fit_to_fork = preload.import_for_ranks(modules)
    gc.freeze()
    gc.enable()
    return libraries.imported_files(besides=before) if fit_to_fork else None


def _exit_code(pid: int) -> int | None:
    """None while the rank lives."""
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None
