"""A digest of the files that a dataset reads, for the changes that its few probed items do not show."""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from torch.utils.data import Dataset

from .functions import code_of

MAX_FILES, MAX_BYTES = 2**11, 2**24
WRITING = {"write", "write_text", "write_bytes", "writelines", "touch", "save", "dump", "a", "ab", "w", "wb"}
"""The files of a dataset that mentions one of these may be its cache or its log."""


def of_files(dataset: object) -> int:
    """A checksum of their content, as far as the limits allow, and not of where they lie."""
    total, left = 0, MAX_BYTES
    for _, path in zip(range(MAX_FILES), _files(dataset, depth=6)):
        with suppress(OSError, ValueError):
            if left and os.path.isfile(path):
                with open(path, "rb") as file:
                    content = file.read(left)
                total, left = zlib.crc32(content, total), left - len(content)
    return total


def _files(dataset: object, depth: int) -> Iterator[str | PurePath]:
    code = code_of(dataset, ["__getitem__"], libraries=True)
    names = code.reading.names
    if WRITING & names or not depth:
        return
    held = {name: value for name, value in getattr(dataset, "__dict__", {}).items() if name in names}
    for _, value in sorted((code_of(dataset, ["__getitem__"]).values | held).items()):
        candidates = value[:MAX_FILES] if isinstance(value, list | tuple) else [value]
        for each in candidates:
            if isinstance(each, Dataset):
                yield from _files(each, depth - 1)
            elif isinstance(each, str | PurePath):
                yield from _named_in(each, names) if os.path.isdir(each) else [each]


def _named_in(folder: str | PurePath, names: set[str]) -> list[Path]:
    """Those whose name or suffix the code mentions, since the folder may hold the job's output too."""
    with suppress(OSError), os.scandir(folder) as entries:
        paths = [Path(entry) for _, entry in zip(range(MAX_FILES + 1), entries)]
        if len(paths) <= MAX_FILES:  # of a larger one, the part that is listed first may change
            return sorted(path for path in paths if path.name in names or (path.suffix and path.suffix in names))
    return []
