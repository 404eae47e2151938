"""The checkpoint of a sharded fit: each rank writes its rows to a file of its own.

Rank 0 then writes the usual file, with a meta tensor in place of each sharded one. Until that is there, nothing refers
to the new parts, and they never replace older ones. So a kill at any moment leaves the earlier checkpoints whole.
"""

import re
import secrets
from pathlib import Path
from typing import Any

import torch

from ..base.sharded import Sharded
from ..data.batches import map_leaves
from ..loop.strategy import Strategy
from .files import PART_NAME, is_seen_by_all, part_file, write_file
from .frozen import PARTIAL_FORMAT
from .runs import JOB_FILE


def write_parts(strategy: Strategy, folder: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Write this rank's part of `content`, and return what is left for rank 0 to write. All ranks call this."""
    world, rows = strategy.world, []
    if not is_seen_by_all(world, folder / JOB_FILE):  # parts on several disks could not be put together
        return strategy.made_whole(content)

    def set_aside(value: Any) -> Any:
        if not isinstance(value, Sharded):
            return value
        rows.append(value.local)
        return torch.empty(value.shape, dtype=value.dtype, device="meta")

    content = map_leaves(set_aside, content)
    tag = world.broadcast(secrets.token_hex(6), what="Checkpoint, which every rank needs")
    part = {"format_version": PARTIAL_FORMAT, "part": [tag, world.rank], "rows": rows}
    write_file(part_file(folder, tag, world.rank), part)
    world.barrier("every rank to write its part of the checkpoint")
    return {**content, "format_version": PARTIAL_FORMAT, "parts": [tag, world.size]}


def remove_unused_parts(folder: Path) -> None:
    """Those of deleted checkpoints, and of saves that were killed. A renamed checkpoint keeps its parts."""
    tags = {path: match[1] for path in folder.iterdir() if (match := re.fullmatch(PART_NAME, path.name))}
    if not tags:
        return
    used = set()
    for path in set(folder.glob("*.pth")) - set(tags):
        try:
            used.add(torch.load(path, map_location="cpu", weights_only=True, mmap=True)["parts"][0])
        except OSError:  # what cannot be read now may still need its parts
            return
        except Exception:  # it is no sharded checkpoint
            continue
    for path, tag in tags.items():
        if tag not in used:
            path.unlink()
