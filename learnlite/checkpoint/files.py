"""The file format of `save` and of checkpoints: plain keys, written atomically, loaded without running code."""

import os
import pickle
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..base.world import World
from ..loop.job import Job
from ..loop.optimizers import UNSCHEDULED, end_schedule, prepare_optimizer

FORMAT_VERSION = 1


class DamagedFile(ValueError):
    """A saved file cannot be read."""


def model_file(learn: Job, name: str | Path) -> Path:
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


def snapshot(learn: Job, with_opt: bool = True) -> dict[str, Any]:
    """The weights and the optimizers' state. The tensors are the live ones, not copies."""
    content: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for part, module in learn.modules().items():
        content[part] = {_plain(key): value for key, value in module.state_dict().items()}
    if with_opt and learn.made_optimizers():
        content["opt"], *content["other_opts"] = (opt.state_dict() for opt in learn.opts)
        content["opt_names"] = [type(opt).__name__ for opt in learn.opts]
        content["scalers"] = [scaler.state_dict() for scaler in learn.scalers]
    return content


def restore(learn: Job, content: dict[str, Any], source: Path, with_opt: bool = True) -> None:
    """Load a snapshot or a bare state dict into the learner. Nothing changes unless the weights fit."""
    if not isinstance(content.get("model"), Mapping):
        content = {"model": content}
    parts = [
        (module, _matched(module, content[part], source)) for part, module in learn.modules().items() if part in content
    ]
    for module, state in parts:
        module.load_state_dict(state)
    if not (with_opt and "opt_names" in content):  # fastai v1 groups its optimizer's parameters differently
        return
    for opt, name, state in zip(learn.opts, content["opt_names"], [content["opt"], *content["other_opts"]]):
        sizes = [[len(group["params"]) for group in groups] for groups in (opt.param_groups, state["param_groups"])]
        if name != type(opt).__name__ or sizes[0] != sizes[1]:
            warnings.warn(
                f"The {name} state in {source} does not fit this optimizer and its layer groups; "
                "only the weights were loaded.",
                stacklevel=3,
            )
            return
        scheduled = UNSCHEDULED in opt.param_groups[0]
        opt.load_state_dict(state)
        if not scheduled:
            end_schedule(opt)
        prepare_optimizer(opt)
    for scaler, state in zip(learn.loss_scalers(), content["scalers"]):
        scaler.load_state_dict(state)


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
    return content


def read_everywhere(world: World, path: Path, content: Any = None) -> dict[str, Any]:
    """Rank 0's file on every rank, sent only if some rank does not see it. Rank 0 may have read its `content`."""
    marks = world.gather((path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None, "a saved file")
    shared = marks.count(marks[0]) == world.size
    if content is None and (shared or world.rank == 0):
        content = read_file(path)
    return content if shared else world.broadcast(content, what="a saved file")


def _plain(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _matched(module: nn.Module, saved: Mapping[str, Any], source: Path) -> dict[str, Any]:
    """`saved` under the module's own keys, whatever wrappers either had."""
    own = module.state_dict()
    keys = {_plain(key): key for key in own}
    saved = {_plain(str(key)): value for key, value in saved.items()}
    if saved.keys() != keys.keys() and all(key.startswith("module.") for key in saved):
        saved = {key.removeprefix("module."): value for key, value in saved.items()}
    sized = [key for key in keys if key in saved and type(own[keys[key]]) is torch.Tensor]
    problems = {
        "missing": [key for key in keys if key not in saved],
        "unexpected": [key for key in saved if key not in keys],
        "of another shape": [key for key in sized if own[keys[key]].shape != getattr(saved[key], "shape", None)],
    }
    if any(problems.values()):
        listed = "; ".join(
            f"{kind}: {', '.join(names[:12])}{', …' * (len(names) > 12)}" for kind, names in problems.items() if names
        )
        raise ValueError(f"{source} does not fit this {type(module).__name__}. Keys {listed}.")
    for key in keys:
        own[keys[key]] = saved[key]  # in the module's own dict, which carries its layers' versions
    return own
