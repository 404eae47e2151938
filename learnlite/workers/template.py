"""The parent's handle on the template: a clean process with torch imported, from which ranks fork in milliseconds.

The user's own process is never forked: its threads or its CUDA context would break the child.
"""

import atexit
import os
import pickle
import selectors
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..distributed.comm.transport import RankFailure
from .libraries import Version, libraries_behind
from .watch import Watch, status

FORKS = sys.platform == "linux"
"""Elsewhere fork is unsafe or missing, and each rank is a fresh interpreter."""
READ_AT_IMPORT = (
    "OMP_",
    "MKL_",
    "OPENBLAS_",
    "KMP_",
    "GOMP_",
    "TORCH",
    "PYTORCH",
    "ATEN_",
    "ONEDNN_",
    "LD_",
    "PYTHON",
    "MALLOC_",
    "CUDA_",
)
UNKNOWN_EXIT = 256
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
"""glibc otherwise hands large temporaries back to the system, and pays page faults for them at each step."""


def python(module: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Run `main()` of a module of this package, in a session of its own so that Ctrl-C reaches only the parent."""
    # A file in the working folder must not stand in for a module that torch imports.
    path = [entry for entry in sys.path if entry and Path(entry) != Path.cwd()] + [str(Path(__file__).parents[2])]
    program = f"import sys; sys.path[:] = {path!r}; from {__package__}.{module} import main; main()"
    environment = {**ALLOCATOR, **os.environ}
    return subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, env=environment, start_new_session=True, **options
    )


class Template:
    """The parent's handle on the template process."""

    def __init__(self) -> None:
        self.made_for, self.lock = _circumstances(), threading.Lock()
        reading, writing = os.pipe()
        self.process = python("fork_server", pass_fds=[writing])
        os.close(writing)
        self.answers = Connection(reading, writable=False)
        self.asked = self.answered = 0
        self.requested: set[str] = set()
        self.imported: list[Version] = []
        self._send(writing)

    def preload(self, modules: list[str], timeout: float) -> bool:
        """Have it import `modules`. False if they have left it unfit to fork, which ends it."""
        if self.requested.issuperset(modules):
            return True
        files = None
        try:
            files = self.ask("import", (modules, os.getcwd(), sys.path, dict(os.environ)), timeout)
        finally:
            if files is None:  # after an interrupt too, since the answer is then unknown
                self.close()
        self.requested.update(modules)
        self.imported += [Version(name, file) for name, file in (files or {}).items()]
        return files is not None

    def ask(self, action: str, argument: object, timeout: float) -> Any:
        """Send a request, and wait for its answer. A template that gives none is ended, to be replaced."""
        with self.lock, selectors.DefaultSelector() as selector:
            watch = Watch(self.process.pid, timeout)
            try:
                selector.register(self.answers, selectors.EVENT_READ)
                self.asked += 1
                self._send((self.asked, action, argument))
                while self.answered != self.asked:  # an interrupt may have left an earlier answer unread
                    if selector.select(0.05):
                        self.answered, answer = self.answers.recv()
                    elif watch.expired():
                        self.close()
                        raise RankFailure(f"The process that starts ranks timed out after {timeout:g} s. Try again.")
            except (EOFError, OSError, ValueError):
                raise RankFailure(
                    "The process that starts ranks has ended; its own error, if any, is shown above. Try again."
                ) from None
        return answer

    def close(self) -> None:
        """End the template."""
        self.process.kill()
        with suppress(OSError, ValueError):
            self.process.communicate()
        self.answers.close()

    def _send(self, message: object) -> None:
        assert self.process.stdin
        self.process.stdin.write(pickle.dumps(message))
        self.process.stdin.flush()


class Forked:
    """A rank forked from the template, with the part of `Popen`'s interface that the parent uses."""

    def __init__(self, template: Template, contact: object, timeout: float) -> None:
        self.template, self.pid = template, template.ask("fork", contact, timeout)
        self.returncode: int | None = None

    def poll(self) -> int | None:
        """A rank outlives the template, which is needed only for its exit code."""
        if self.returncode is None and status(self.pid)[0] in ("Z", "X", ""):
            try:
                self.returncode = self.template.ask("poll", self.pid, timeout=1.0)
            except RankFailure:
                self.returncode = UNKNOWN_EXIT
        return self.returncode


_template: Template | None = None
_left_to_ranks: set[str] = set()  # the packages whose import a fork does not survive
imported_on_ranks: set[str] = set()
"""What the latest ranks had to import themselves, as inside a function."""


def warm_up() -> Template | None:
    """Start the template unless it runs already, without waiting for it."""
    global _template
    if FORKS and (_template is None or _template.process.poll() is not None or _template.made_for != _circumstances()):
        _close()
        _template = Template()
    return _template if FORKS else None


def preload_libraries(modules: Iterable[str], timeout: float) -> None:
    """Import once, in the template, the libraries that ranks will need for `modules`."""
    if not (template := warm_up()):
        return
    if not all(version.is_current() for version in template.imported):
        template.close()
        return preload_libraries(modules, timeout)
    for package, names in libraries_behind([*modules, *imported_on_ranks]).items():
        if package not in _left_to_ranks and not template.preload(names, timeout):
            _left_to_ranks.add(package)
            return preload_libraries(modules, timeout)
    imported_on_ranks.clear()


def start_rank(contact: object, timeout: float) -> "Forked | subprocess.Popen[bytes]":
    """Start one rank, which calls back as its `contact` says."""
    if template := warm_up():
        return Forked(template, contact, timeout)
    process = python("rank")
    assert process.stdin
    with process.stdin:
        pickle.dump(contact, process.stdin)
    return process


@atexit.register
def _close() -> None:
    if _template is not None and _template.made_for[0] == os.getpid():
        _template.close()


def _circumstances() -> tuple[Any, ...]:
    """What a running template cannot catch up with."""
    cpus = os.sched_getaffinity(0)
    return (
        os.getpid(),
        cpus,
        {
            name: value
            for name, value in os.environ.items()
            if name.startswith(READ_AT_IMPORT) and name != "TORCHINDUCTOR_CACHE_DIR"
        },
    )
