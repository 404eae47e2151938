"""The file format of `save` and of checkpoints: plain keys, written atomically, loaded without running code."""

import os
import pickle
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..base.world import World
from ..loop.strategy import Mismatch, Strategy
from .migrate import from_format_1

if TYPE_CHECKING:
    from ..learner import Learner

FORMAT_VERSION = 2


class DamagedFile(ValueError):
    """A saved file cannot be read."""


def model_file(learn: "Learner", name: str | Path) -> Path:
    """Where the model called `name` is saved."""
    path = learn.path.absolute() / Path(learn.model_dir).expanduser() / Path(name).expanduser()
    return path if path.suffix in (".pth", ".pt") else path.with_name(f"{path.name}.pth")


def prepare_folder(folder: Path) -> None:
    """Make sure that files can be written to `folder`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise type(error)(f"Cannot write to {folder}: {error.strerror}. Choose another path or model_dir.") from None


def snapshot(learn: "Learner", with_opt: bool = True) -> dict[str, Any]:
    """The weights and the optimizers' state. The tensors are the live ones, not copies."""
    optimizers = learn.optimizers.state_dict() if with_opt else {}
    return {"format_version": FORMAT_VERSION, **_strategy(learn).state_dict(), **optimizers}


def restore(learn: "Learner", content: dict[str, Any], source: Path, with_opt: bool = True) -> None:
    """Load a snapshot or a bare state dict into the learner. Nothing changes unless the weights fit."""
    if not isinstance(content.get("model"), Mapping):
        content = {"model": content}
    try:
        _strategy(learn).load_state_dict(content)
    except Mismatch as error:
        raise ValueError(f"{source} {error}.") from None
    if with_opt and "opt_names" in content:  # fastai v1 groups its optimizer's parameters differently
        try:
            learn.optimizers.load_state_dict(content)
        except Mismatch as error:
            warnings.warn(f"{source} {error}; only the weights were loaded.", stacklevel=3)


def _strategy(learn: "Learner") -> Strategy:
    return learn.current_run.strategy if learn.at_work else Strategy(learn, learn.world)


def write_file(path: Path, content: dict[str, Any]) -> None:
    """Replace `path` in one step; a kill or a full disk leaves what was there."""
    prepare_folder(path.parent)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            getattr(cause, "errno", None) or 0, f"Could not save {path}: {cause}. Earlier files are intact."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def read_file(path: Path) -> dict[str, Any]:
    """The content of a saved file, on the CPU."""
    if not path.is_file():
        known = ", ".join(sorted(each.stem for each in path.parent.glob("*.pth"))) or "none"
        raise FileNotFoundError(f"There is no file {path}. Saved in that folder: {known}.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise DamagedFile(
            f"{path} is damaged, or holds objects that could run code. Save plain state dicts."
        ) from error
    if not isinstance(content, dict):
        raise DamagedFile(f"{path} holds a {type(content).__name__}, not a state dict.")
    if content.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(f"{path} has the newer format version {content['format_version']}. Upgrade learnlite.")
    if content.get("format_version") == 1:
        return from_format_1(content)
    return content


def read_everywhere(world: World, path: Path, content: Any = None) -> dict[str, Any]:
    """Rank 0's file on every rank, sent only if some rank does not see it. Rank 0 may have read its `content`."""
    marks = world.gather((path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None, "a saved file")
    shared = marks.count(marks[0]) == world.size
    if content is None and (shared or world.rank == 0):
        content = read_file(path)
    return content if shared else world.broadcast(content, what="a saved file")
