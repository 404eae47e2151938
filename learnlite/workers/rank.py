"""The life of one rank: call the parent, do its work, report, and hand over state if asked."""

import gc
import io
import multiprocessing
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
import types
import warnings
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Client
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import cloudpickle
import torch
import torch.distributed as dist

from ..base.memory import collector_paused, release_freed_memory
from ..callbacks import screen
from ..distributed.launch import group
from ..distributed.launch.launchers import Launch, loopback_interface
from ..distributed.launch.rendezvous import meet
from .calls import relay_calls, shared_objects
from .environment import Environment
from .failure import Failure
from .libraries import imported_files
from .logs import relay_logs
from .preload import catch_up
from .serialize import Deserializer
from .template import FORKS
from .write_back import write_state


@dataclass
class Contact:
    """How a new process reaches its parent, through a socket in a private folder."""

    address: str
    key: bytes
    folder: str


@dataclass
class Task:
    """What a rank is to do."""

    launch: Launch
    local_size: int
    gpu: int | None
    backend: str
    environment: Environment
    path: str  # of the file that holds the serialized work
    start: int  # where in it the pickle starts


class _Parent:
    """The connection to the parent. A thread listens on it, so that a busy rank still dies with the parent."""

    def __init__(self, contact: Contact) -> None:
        self.contact, self.pid = contact, os.getpid()
        self.connection = Client(contact.address, authkey=contact.key)
        self.connection.send(self.pid)
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.outbox: queue.Queue[bytes] = queue.Queue(256)
        for duty in self._listen, self._speak:
            threading.Thread(target=duty, daemon=True).start()

    def send(self, *message: Any) -> None:
        self.outbox.put(pickle.dumps(message))

    def _speak(self) -> None:
        # On a thread, where no interrupt can cut a message in half.
        with suppress(OSError):
            while True:
                self.connection.send_bytes(self.outbox.get())

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.inbox.put(pickle.loads(self.connection.recv_bytes()))
        shutil.rmtree(self.contact.folder, ignore_errors=True)
        _die()


class _Output(io.TextIOBase):
    """Sends whole lines to the parent's stream of the same name. In the template, it drops them."""

    encoding = "utf-8"

    def __init__(self, name: str) -> None:
        self.parent: _Parent | None = None
        self.name, self.held, self.real = name, "", getattr(sys, name)

    def write(self, text: str) -> int:
        if self.parent is None:
            return len(text)
        if os.getpid() != self.parent.pid:  # a forked loader worker
            os.write(self.fileno(), text.encode(errors="replace"))
        else:
            self.held += text
            if "\n" in text or "\r" in text:
                self.flush()
        return len(text)

    def flush(self) -> None:
        text, self.held = self.held, ""
        if text and self.parent and os.getpid() == self.parent.pid:
            self.parent.send("print", self.name, text)

    def fileno(self) -> int:
        return int(self.real.fileno())


STDOUT, STDERR = _Output("stdout"), _Output("stderr")


def main() -> None:
    """The entry of a fresh interpreter."""
    serve(pickle.load(sys.stdin.buffer))


def serve(contact: Contact) -> NoReturn:
    """Run until the parent ends this process."""
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        parent = _Parent(contact)
        _redirect(parent)
        inherited = set(sys.modules)
        task = parent.inbox.get()
        result = mutable = failure = None
        kept: list[Any] = []
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            work, mutable, kept = _prepare(task, parent)
            relay_logs(task.environment.loggers, task.environment.logs_disabled_to, parent.send)
            if mutable:  # under `launch`, rank 0 is the one that calls `fit`
                relay_calls(shared_objects(mutable, kept), task.launch.rank, parent.send)
            result = work()
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        except BaseException as error:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            failure = Failure.of(error, kept)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        release_freed_memory()
        sys.stdout.flush()
        sys.stderr.flush()
        parent.send("done", failure, mutable is not None, list(imported_files(besides=inherited)))
        while True:
            try:
                with open(parent.inbox.get(), "r+b") as file:
                    start = write_state(file, result, mutable or [], kept)
                parent.send("state", start, None)
            except Exception as error:
                parent.send("state", None, Failure.of(error, kept))
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(1)


def _redirect(parent: _Parent) -> None:
    def warn(message: Any, category: Any, filename: str, lineno: int, *_: Any) -> None:
        if os.getpid() != parent.pid:
            sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))
        else:
            known = next(kind for kind in category.__mro__ if kind.__module__ == "builtins")
            parent.send("warn", str(message), known, filename, lineno)

    STDOUT.parent = STDERR.parent = parent
    sys.stdout, sys.stderr = STDOUT, STDERR
    warnings.showwarning = warn  # type: ignore[assignment]
    screen.relay = lambda *message: parent.send("show", *message)


def _prepare(task: Task, parent: _Parent) -> tuple[Any, list[Any], list[Any]]:
    launch = task.launch
    catch_up(launch.rank)
    task.environment.adopt(task.local_size)
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    variables = {
        "RANK": launch.rank,
        "WORLD_SIZE": launch.size,
        "LOCAL_RANK": launch.local_rank,
        "LOCAL_WORLD_SIZE": task.local_size,
        "MASTER_ADDR": launch.address,
        "MASTER_PORT": launch.port,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    device = torch.device("cpu") if task.gpu is None else group.choose_gpu(task.gpu)
    deserializer = Deserializer(task.path, task.start, device)
    with collector_paused():
        work, mutable = deserializer.load()
        kept = deserializer.load()
        gc.freeze()  # all that has arrived stays until the end
    _expose_cell_code(kept)
    parent.send("started")
    if launch.one_node:
        os.environ.update(GLOO_SOCKET_IFNAME=loopback_interface(), NCCL_SOCKET_IFNAME=loopback_interface())
        store: dist.Store = dist.FileStore(os.path.join(parent.contact.folder, "store"), launch.size)
    else:
        store = meet(launch)
    group.join(launch, store, task.backend)
    return work, mutable, kept


def _expose_cell_code(code: list[Any]) -> None:
    """Let the plain pickles between a rank and its loader workers carry what the user's cells define."""

    def from_cell(obj: Any) -> bool:
        return isinstance(obj, type | types.FunctionType) and (obj.__module__ == "__main__" or "<" in obj.__qualname__)

    def by_value(_: object, obj: Any) -> Any:
        return (cloudpickle.loads, (cloudpickle.dumps(obj),)) if from_cell(obj) else NotImplemented

    vars(sys.modules["__main__"]).update({obj.__name__: obj for obj in code if from_cell(obj)})
    if FORKS:
        multiprocessing.set_start_method("fork", force=True)
    else:
        ForkingPickler.reducer_override = by_value  # type: ignore[method-assign]


def _die() -> NoReturn:
    """End this rank, and the loader workers in its process group."""
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
