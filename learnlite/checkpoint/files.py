"""The file format of `save` and of checkpoints: plain keys, written atomically, loaded without running code."""

import os
import pickle
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import torch

from ..base.memory import collector_paused
from ..base.world import World
from ..callbacks.averaging import ema_among
from ..data.batches import map_leaves
from ..history.locks import abandoned, process_tag
from ..loop.strategy import Mismatch, Strategy
from .frozen import PARTIAL_FORMAT, with_frozen, without_frozen
from .migrate import from_format_1
from .numpy_pickles import load_with_numpy
from .plain import Unloadable, from_plain, to_plain

if TYPE_CHECKING:
    from ..learner import Learner

FORMAT_VERSION = 2
PART_NAME = r"part-([0-9a-f]{12})-\d+\.pth"
FOLDER_FLAG = 0x10  # among a zip entry's attributes


class DamagedFile(ValueError):
    """A saved file cannot be read."""


def model_file(learn: "Learner", name: str | Path) -> Path:
    """Where the model called `name` is saved."""
    path = learn.path.absolute() / Path(learn.model_dir).expanduser() / Path(name).expanduser()
    return path if path.suffix in (".pth", ".pt") else path.with_name(f"{path.name}.pth")


def prepare_folder(folder: Path) -> None:
    """Make sure that files can be written to `folder`, and clear away what killed saves have left there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise type(error)(f"Cannot write to {folder}: {error.strerror}. Choose another path or model_dir.") from None
    remove_partial_files(folder)


def remove_partial_files(folder: Path) -> None:
    """Those of live processes stay."""
    for path in abandoned(folder, r"\..+\.pth?\.((?:[0-9a-f]{8}-)?\d+)\.partial"):
        with suppress(OSError):
            path.unlink()


def snapshot(learn: "Learner", with_opt: bool = True, frozen: bool = True) -> dict[str, Any]:
    """The weights and the optimizers' state. The tensors are the live ones, not copies."""
    strategy = strategy_of(learn)
    optimizers = strategy.made_whole(learn.optimizers.state_dict() if with_opt else {})
    try:
        to_plain(optimizers, "The optimizer's state")
    except Unloadable as error:  # which must not cost the weights
        warnings.warn(f"{error} Only the weights are saved.", stacklevel=3)
        optimizers = {}
    content = {"format_version": FORMAT_VERSION, **strategy.state_dict(), **optimizers}
    return strategy.made_whole(content if frozen else without_frozen(strategy, content))


def restore(learn: "Learner", content: dict[str, Any], source: Path, with_opt: bool = True) -> None:
    """Load a snapshot or a bare state dict into the learner. Nothing changes unless the weights fit."""
    if not isinstance(content.get("model"), Mapping):
        content = {"model": content}
    if not isinstance(content.get("loss_func", {}), Mapping):
        raise DamagedFile(f"{source} is damaged: its loss_func is no state dict.")
    strategy = strategy_of(learn)
    with blaming(source):
        strategy.load_state_dict(with_frozen(strategy, content))
    if learn.at_work:  # between runs, an `EMA` notices new weights itself
        ema_among(learn.current_run.events.callbacks).reset()
    if with_opt and "opt_names" in content:  # fastai v1 groups its optimizer's parameters differently
        try:
            learn.optimizers.load_state_dict(content)
        except Mismatch as error:
            warnings.warn(f"{source} {error}; only the weights were loaded.", stacklevel=3)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise DamagedFile(
                f"{source} is damaged: its optimizer state is malformed. Load it with with_opt=False."
            ) from error


@contextmanager
def blaming(source: Path | None) -> Iterator[None]:
    """Name the file whose state does not fit."""
    try:
        yield
    except Mismatch as error:
        raise ValueError(f"{source} {error}.") from None


def strategy_of(learn: "Learner") -> Strategy:
    """The current run's, or between runs that of one process."""
    return learn.current_run.strategy if learn.at_work else Strategy(learn, learn.world)


def write_file(path: Path, content: dict[str, Any], replacing: AbstractContextManager[None] | None = None) -> None:
    """Replace `path` in one step, inside `replacing`; a kill or a full disk leaves what was there."""
    prepare_folder(path.parent)
    partial = path.with_name(f".{path.name}.{process_tag()}.partial")
    try:
        with saving(path):
            with partial.open("wb") as file:
                dump(content, file)
                file.flush()
                os.fsync(file.fileno())
            with replacing or nullcontext():
                os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def dump(content: dict[str, Any], file: IO[bytes]) -> None:
    """Write `content` in a form that is sure to load, with checksums."""
    plain, types = to_plain(content, "The state")
    wanted = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save({**plain, "types": types} if types else plain, file)
    finally:
        torch.serialization.set_crc32_options(wanted)


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """Name the file in the error of a failed write, which torch reports as a RuntimeError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            getattr(cause, "errno", None) or 0, f"Could not save {path}: {cause}. Earlier files are intact."
        ) from error


def part_file(folder: Path, tag: str, rank: int) -> Path:
    """Where a rank's part of a sharded checkpoint is."""
    path = folder / f"part-{tag}-{rank}.pth"
    if path.parent != folder or not re.fullmatch(PART_NAME, path.name):
        raise ValueError(f"{tag!r} names no part.")
    return path


@collector_paused()
def read_file(path: Path, strategy: Strategy | None = None, verified: bool = False) -> dict[str, Any]:
    """The content of a saved file, on the CPU. For a sharded `strategy`, only the rows that it takes are read."""
    mapped = strategy is not None and strategy.is_sharded
    content = _read_one(path, mapped, verified)
    if not (content.get("format_version") == PARTIAL_FORMAT and "parts" in content):
        return content
    with _reading(path, "is a sharded checkpoint, and one of the part files beside it is damaged or missing"):
        (tag, ranks), rows = content.pop("parts"), []
        for rank in range(ranks):
            part = _read_one(part_file(path.parent, tag, rank), True, verified)
            if part["part"] != [tag, rank]:
                raise ValueError(f"Part {rank} holds {part['part']}.")
            rows.append(part["rows"])
        pieces, join = zip(*rows, strict=True), strategy.joined if strategy else Strategy.joined
        return map_leaves(lambda x: join(next(pieces), x.shape) if getattr(x, "is_meta", False) else x, content)


def _read_one(path: Path, mapped: bool, verified: bool) -> dict[str, Any]:
    if not path.is_file():
        known = ", ".join(sorted(each.stem for each in path.parent.glob("*.pth"))) or "none"
        raise FileNotFoundError(f"There is no file {path}. Saved in that folder: {known}.")
    with _reading(path, "is damaged. Use another copy, or an earlier file"):
        if not verified:
            _verify(path)
    with _reading(path, "is damaged, or holds objects that could run code. Save plain state dicts"):
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and zipfile.is_zipfile(path))
        except pickle.UnpicklingError:
            content = load_with_numpy(path)
    if not isinstance(content, dict):
        raise DamagedFile(f"{path} holds a {type(content).__name__}, not a state dict.")
    version = content.get("format_version", 0)
    if type(version) is not int:
        raise DamagedFile(f"{path} is damaged: its format_version is no whole number.")
    if version > PARTIAL_FORMAT:
        raise ValueError(f"{path} has the newer format version {version}. Upgrade learnlite.")
    with _reading(path, f"is damaged: it does not hold what format {version} does"):
        if version == 1:
            return from_format_1(content)
        return from_plain(content, content.pop("types", {})) if version else content


@contextmanager
def _reading(path: Path, problem: str) -> Iterator[None]:
    try:
        yield
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a parser that meets damage may raise anything
        raise DamagedFile(f"{path} {problem}.") from error


def _verify(path: Path) -> None:
    """Compare each record with its checksum, which torch writes but never reads."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # torch's format before 1.6 has none
            return
        archive = zipfile.ZipFile(file)
        for entry in archive.infolist():
            if entry.external_attr & FOLDER_FLAG and entry.file_size:  # torch would leave its tensor unfilled
                raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
        if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
            raise zipfile.BadZipFile(f"{name} does not match its checksum")


def is_seen_by_all(world: World, path: Path) -> bool:
    """Whether every rank finds the file that rank 0 does."""
    marks = world.gather((path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None, "a saved file")
    return marks[0] is not None and marks.count(marks[0]) == world.size


def read_everywhere(strategy: Strategy, path: Path, content: Any) -> dict[str, Any]:
    """The file whose `content` rank 0 has read, on every rank. It is sent only if some rank does not see it."""
    world = strategy.world
    if is_seen_by_all(world, path):
        return content if world.rank == 0 else read_file(path, strategy, verified=strategy.is_sharded)
    if strategy.is_sharded and world.rank == 0:  # it has read only its own rows
        content = read_file(path)
    return world.broadcast(content, what="a saved file")
