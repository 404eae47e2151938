"""The runs in a checkpoint folder, and the files of each of their fits."""

import json
import re
import warnings
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..history.files import write_json
from ..history.locks import Busy, locked
from ..loop.strategy import Strategy
from .files import DamagedFile, read_file, saving
from .identity.job import Job

JOB_FILE = "job.json"


def numbered(folder: Path, prefix: str) -> list[Path]:
    """The entries called `prefix` and a number, highest first."""
    found = [path for path in folder.glob(f"{prefix}*") if re.fullmatch(r"[0-9]+", path.name.removeprefix(prefix))]
    return sorted(found, key=lambda path: -int(path.name.removeprefix(prefix)))


@dataclass
class Label:
    """What a saved fit is. One of format 1 has only its `old_settings`."""

    finished: bool
    job: Job | None
    old_settings: dict[str, Any] | None = None


class SavedFit:
    """The folder `run-N/fit-N`, which need not exist yet."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.run = folder, folder.parent.name

    def files(self) -> list[Path]:
        """Its checkpoints, newest first. Files under other names are the user's."""
        named = (path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d{9,}(-epoch)?\.pth", path.name))
        return sorted(named, reverse=True)

    @cached_property
    def label(self) -> Label | None:
        """From a small file beside the checkpoints, or failing that from one of them."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            content = json.loads((self.folder / JOB_FILE).read_bytes())
            if content.pop("crc32") == zlib.crc32(json.dumps(content).encode()):
                return Label(content["finished"], Job(**content["job"]))
        for path in self.files():
            with suppress(DamagedFile, KeyError):
                fit = read_file(path)["fit"]
                job = Job(**json.loads(fit["job"])) if "job" in fit else None
                return Label(fit["parts"]["position"]["after"] == "fit", job, fit.get("settings"))
        return None

    def write_label(self, job: Job, finished: bool) -> None:
        """Say what this fit is, so that nobody has to open a checkpoint to find out."""
        content = {"finished": finished, "job": asdict(job)}
        with saving(self.folder / JOB_FILE):
            write_json(self.folder / JOB_FILE, {**content, "crc32": zlib.crc32(json.dumps(content).encode())})

    @property
    def finished(self) -> bool:
        """Whether this fit came to its end."""
        return self.label is not None and self.label.finished

    @property
    def abandoned(self) -> bool:
        """Whether its run stopped short, in this fit or a later one, and no process works on it."""
        last = self if not self.finished else SavedFit(numbered(self.folder.parent, "fit-")[0])
        return not (last.finished or last.live)

    @property
    def live(self) -> bool:
        """Whether a process is writing to it."""
        try:
            with locked(self.folder):
                return False
        except Busy:
            return True

    def read(self, to_extend: bool, strategy: Strategy | None = None) -> tuple[Path, dict[str, Any]]:
        """The newest sound checkpoint. One `to_extend` must not show the work of any `on_train_end`."""
        for path in self.files():
            try:
                content = read_file(path, strategy)
                if "fit" not in content:
                    raise DamagedFile(f"{path} is no checkpoint.")
            except DamagedFile:
                warnings.warn(f"{path} is damaged; resuming from the checkpoint before it.", stacklevel=2)
                continue
            if not (to_extend and content["fit"].get("closed")):
                return path, content
        raise DamagedFile(
            f"Every checkpoint in {self.folder} is damaged. Delete the folder, or leave resume out to start a new run."
        )
