"""Read MNIST or Fashion-MNIST from a folder of IDX files, gzipped or not."""

import gzip
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"  # from the package dataset-fashion-mnist


def read_idx(folder, name):
    path = next(Path(folder).expanduser().rglob(f"{name}*ubyte*"), None)
    if path is None:
        raise SystemExit(f"There is no {name} file in {folder}. Pass a folder of IDX files with --data.")
    raw = bytearray(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
    shape = [int.from_bytes(raw[4 * axis : 4 * axis + 4]) for axis in range(1, raw[3] + 1)]
    return torch.frombuffer(raw, dtype=torch.uint8, offset=4 + 4 * len(shape)).view(shape)


def read_sets(folder, limit=None):
    """The training and test sets, each cut to `limit` items, with pixels scaled to about unit variance."""
    pairs = [(read_idx(folder, f"{part}-images"), read_idx(folder, f"{part}-labels")) for part in ("train", "t10k")]
    return [TensorDataset((x[:limit, None] / 255 - 0.29) / 0.35, y[:limit].long()) for x, y in pairs]
