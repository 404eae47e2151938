"""The parent's side of a set of ranks: start them, pass on what they say, and end them."""

import math
import os
import pickle
import shutil
import signal
import tempfile
import threading
import time
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Listener, wait
from pathlib import Path
from typing import IO, Any

from ..base.output import say
from ..callbacks.screen import show
from ..distributed.comm.same_host import anonymous_file
from ..distributed.comm.transport import RankFailure
from ..history.locks import abandoned, process_tag
from . import template
from .calls import handle_call
from .failure import Failure
from .logs import handle_log
from .rank import Contact, Task
from .template import start_rank
from .watch import Watch, limit_reads

GRACE_SECONDS = 3.0
"""How long the other ranks get to stop by themselves once one has failed."""


@dataclass
class Worker:
    """One rank, as the parent sees it."""

    task: Task
    process: Any
    connection: Any = None
    done: bool = False
    has_state: bool = False
    failure: Failure | None = None
    state: tuple[int | None, Failure | None] | None = None
    watch: Watch | None = None
    duty: str = ""  # what the watch waits for
    timed_out: bool = False

    @property
    def rank(self) -> int:
        return self.task.launch.rank

    @property
    def dead(self) -> bool:
        return self.process.returncode is not None

    def expect(self, duty: str, timeout: float, may_wait: bool = False) -> None:
        """From now on, give the rank `timeout` seconds without progress in its `duty`."""
        self.duty, self.watch = duty, Watch(self.process.pid, timeout, may_wait)

    def exit_error(self) -> RankFailure:
        """The error for a rank that ended without a word."""
        code = self.process.returncode
        if self.timed_out and self.watch:
            how = "was stopped" if self.watch.stopped else "got stuck"
            return RankFailure(
                f"Rank {self.rank} {how} while {self.duty}, and timed out after {self.watch.timeout:g} s."
            )
        if code == template.UNKNOWN_EXIT:
            return RankFailure(f"Rank {self.rank} ended, and so did the process that started it.")
        if code >= 0:
            return RankFailure(f"Rank {self.rank} exited with code {code}.")
        hint = ""
        if -code == signal.SIGKILL:
            hint = " The system does that when memory runs out; try a smaller batch."
        elif -code == signal.SIGABRT and self.task.backend == "nccl":
            hint = " NCCL does that when a wait for another rank times out; its message is on the standard error."
        return RankFailure(f"Rank {self.rank} was killed by {signal.Signals(-code).name} (signal {-code}).{hint}")


class Pool:
    """Ranks and their files, all of which are gone once `stack` has unwound."""

    def __init__(self, stack: ExitStack, timeout: float) -> None:
        self.stack, self.timeout = stack, timeout
        self.workers: list[Worker] = []
        for folder in abandoned(Path(tempfile.gettempdir()), r"learnlite-([0-9a-f]{8}-\d+)-\w+", stale_after=math.inf):
            shutil.rmtree(folder, ignore_errors=True)  # a kill left no time for that
        prefix = f"learnlite-{process_tag()}-"
        self.folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True))
        self.signals: list[int] = []  # received by the parent, and still to be passed on
        self.failed: list[Worker] = []  # in the order in which they failed or died
        self.warned: dict[Any, Any] = {}
        self.shared: list[Any] = []  # what `in_caller`'s calls refer to
        self.polled = 0.0  # when the processes were last asked whether they live
        self.interrupted = False
        self.error: BaseException | None = None  # the parent's own, held back until the progress is in

    def new_file(self) -> tuple[IO[bytes], str]:
        """A file that only this user's processes can open, and its path."""
        if template.FORKS:
            file = self.stack.enter_context(anonymous_file())
            path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        else:
            descriptor, path = tempfile.mkstemp(dir=self.folder)
            os.close(descriptor)
        return self.stack.enter_context(open(path, "r+b")), path

    def start(self, tasks: list[Task]) -> None:
        """Start a rank per task."""
        key = os.urandom(32)
        address = os.path.join(self.folder, "parent") if os.name == "posix" else None
        listener = self.stack.enter_context(Listener(address, backlog=len(tasks), authkey=key))
        self.stack.callback(self._end)
        for task in tasks:
            self.workers.append(Worker(task, start_rank(Contact(listener.address, key, self.folder), self.timeout)))
            self.workers[-1].expect("starting", self.timeout)
        # Accepting cannot be polled, and a rank may die before it calls.
        self.acceptor = threading.Thread(target=self._accept, args=[listener], daemon=True)
        self.acceptor.start()

    def wait(self) -> None:
        """Until all ranks are done, or the grace after the first failure is over."""
        deadline = None
        while not all(worker.done or worker.dead for worker in self.workers):
            self.listen()
            # After an interrupt, every rank may finish its step.
            if any(m.dead or (m.failure and not self.interrupted) for m in self.failed):
                deadline = deadline or time.monotonic() + GRACE_SECONDS
                if time.monotonic() > deadline:
                    return

    def fetch(self, worker: Worker) -> tuple[str, int] | None:
        """Have a rank write its result and state; None if it dies first, or cannot after a failure."""
        _, path = self.new_file()
        worker.expect("sending its state back", self.timeout)
        with suppress(OSError):
            worker.connection.send(path)
        while worker.state is None and not worker.dead:
            self.listen()
        worker.watch = worker.watch if worker.dead else None
        start, failure = worker.state or (None, None)
        if failure and not self.failed:  # else the first error is the one to show: it may have spoiled this GPU
            raise TypeError(f"Rank {worker.rank}'s result cannot be sent back: {failure.message}")
        return None if start is None else (path, start)

    def stop_for(self, error: BaseException) -> None:
        """The parent has failed, so have the ranks stop in good order."""
        if self.error is None:
            self.error = error
            if not (self.interrupted or self.signals):
                self.signals.append(signal.SIGINT)

    def kill(self) -> None:
        """End the ranks, without waiting for that. Their files stay."""
        for worker in self.workers:
            if not worker.dead:
                _kill(worker)

    def listen(self) -> None:
        """Handle what the ranks have said, and notice those that have died."""
        if self.signals and all(worker.connection or worker.dead for worker in self.workers):
            self._signal(self.signals.pop())
        talking = {m.connection: m for m in self.workers if m.connection and not m.connection.closed}
        starting = len(talking) < len(self.workers) and self.acceptor.is_alive()
        timeout = 0.002 if starting else 0.05  # a rank that has yet to connect cannot end this wait
        for connection in wait(list(talking), timeout):
            try:
                message = talking[connection].connection.recv()
            except BlockingIOError:  # it has stopped in the middle of a message
                talking[connection].timed_out = True
                _kill(talking[connection])
            except (EOFError, OSError):
                talking[connection].connection.close()
                self.polled = 0.0
            else:
                try:
                    self._handle(talking[connection], *message)
                except Exception as error:  # such as a warning that the caller has made an error
                    self.stop_for(error)
        # A dead rank's loader workers can hold its connection open.
        if time.monotonic() - self.polled > 0.1:
            self.polled = time.monotonic()
            for worker in self.workers:
                if not worker.dead and worker.process.poll() is not None:
                    self.failed.append(worker)
                    _kill(worker)
            self._end_the_stuck()

    def _end_the_stuck(self) -> None:
        """One that was stopped may hold the others up, and then takes the blame alone."""
        alive = [worker for worker in self.workers if not worker.dead]
        if any(worker.timed_out for worker in alive):  # it is dying
            return
        watched = [(worker, worker.watch) for worker in alive if worker.watch]
        stuck = [worker for worker, watch in watched if watch.expired()]
        stopped = [worker for worker, watch in watched if watch.stopped]
        if stuck:
            for worker in stopped or stuck:
                worker.timed_out = True
                _kill(worker)

    def _handle(self, worker: Worker, kind: str, *content: Any) -> None:
        if kind == "print":
            say(content[1], end="", stream=content[0])
        elif kind == "warn":
            warnings.warn_explicit(*content, registry=self.warned)  # type: ignore[call-overload]
        elif kind == "log":
            handle_log(*content)
        elif kind == "call":
            handle_call(self.shared, self.stack, *content)
        elif kind == "show":
            show(*content)
        elif kind == "started":  # ranks that wait for it have their own timeout, and can say more
            worker.expect("working", self.timeout + GRACE_SECONDS, may_wait=True)
        elif kind == "state":
            worker.state = content
        else:
            worker.done, worker.watch = True, None
            worker.failure, worker.has_state, modules = content
            template.imported_on_ranks.update(modules)
            if worker.failure:
                self.failed.append(worker)

    def _accept(self, listener: Listener) -> None:
        with suppress(OSError, EOFError):
            for _ in self.workers:
                connection = listener.accept()
                limit_reads(connection, self.timeout)
                pid = connection.recv()
                worker = next(m for m in self.workers if m.process.pid == pid)
                connection.send_bytes(pickle.dumps(worker.task))
                worker.connection = connection

    def _signal(self, number: int) -> None:
        self.interrupted = True
        for worker in self.workers:
            if not (worker.done or worker.dead):
                with suppress(ProcessLookupError):
                    os.kill(worker.process.pid, number)

    def _end(self) -> None:
        self.kill()
        deadline = time.monotonic() + self.timeout  # a process inside a driver call may outlive a kill
        for worker in self.workers:
            while worker.process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.001)
            if worker.connection:
                worker.connection.close()
        show("close")


def _kill(worker: Worker) -> None:
    """End a rank with its loader workers. One that has only just started has no process group yet."""
    pid = worker.process.pid
    if os.name == "posix":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
    if not worker.dead:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
