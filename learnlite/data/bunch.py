"""The loaders of a job."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from fastcore.basics import listify
from torch.utils.data import DataLoader, Dataset, IterableDataset

Loader = Iterable[Any]
Transforms = Callable[[Any], Any] | Iterable[Callable[[Any], Any]] | None
LoaderT = TypeVar("LoaderT", bound=Loader)


class _OwnBatches(list[Any]):
    """A list that can carry the mark of `own_share`."""


def own_share(loader: LoaderT) -> LoaderT:
    """A copy of `loader`, marked as this rank's own share of the data, so that it is not sharded.

    Ranks may then hold different numbers of batches, or none.
    """
    marked: Any = _OwnBatches(loader) if isinstance(loader, list | tuple) else copy.copy(loader)
    marked.learnlite_own_share = True
    return marked


def is_own_share(loader: Loader) -> bool:
    """Whether `own_share` marked this loader."""
    return getattr(loader, "learnlite_own_share", False)


def check_loader(loader: object, name: str) -> None:
    """Refuse what cannot be read batch by batch, again and again."""
    if isinstance(loader, Dataset) or hasattr(loader, "shape") or not isinstance(loader, Iterable):
        raise TypeError(
            f"{name} must be a DataLoader, not {type(loader).__name__}. "
            "Wrap a dataset in DataLoader(dataset, batch_size=…), or use DataBunch.create(train_ds, valid_ds)."
        )
    if isinstance(loader, Iterator) and iter(loader) is loader and not hasattr(loader, "__len__"):
        raise TypeError(f"{name} is an iterator, which one epoch would use up. Pass a DataLoader.")


class DataBunch:
    """Training, validation and test loaders, and the transforms of their batches.

    `dl_tfms` are functions from batch to batch, run once it is on the device. Give a list for all
    loaders, or `{"train": […], "valid": […]}`.
    """

    def __init__(
        self,
        train_dl: Loader,
        valid_dl: Loader | None = None,
        test_dl: Loader | None = None,
        dl_tfms: Transforms | Mapping[str, Transforms] = None,
    ) -> None:
        self.train_dl, self.valid_dl, self.test_dl, self.dl_tfms = train_dl, valid_dl, test_dl, dl_tfms
        check_loader(train_dl, "train_dl")
        for name, loader in ("valid_dl", valid_dl), ("test_dl", test_dl):
            if loader is not None:
                check_loader(loader, name)
        if isinstance(dl_tfms, Mapping) and not set(dl_tfms) <= {"train", "valid"}:
            raise ValueError(f"The keys of dl_tfms are 'train' and 'valid', not {list(dl_tfms)}.")

    @classmethod
    def create(
        cls,
        train_ds: Any,
        valid_ds: Any = None,
        bs: int = 64,
        val_bs: int | None = None,
        *,
        test_ds: Any = None,
        dl_tfms: Transforms | Mapping[str, Transforms] = None,
        **loader_kwargs: Any,
    ) -> "DataBunch":
        """Make the loaders from datasets. `bs` is per rank; other keywords go to `DataLoader`.

        Training is shuffled and drops the last partial batch, unless `shuffle` or `drop_last` is False.
        """
        if any(isinstance(ds, DataLoader) for ds in (train_ds, valid_ds, test_ds)):
            raise TypeError("DataBunch.create takes datasets. For loaders, use DataBunch(train_dl, valid_dl).")
        if "batch_size" in loader_kwargs:
            raise TypeError("DataBunch.create calls the batch size `bs`.")
        own_order = isinstance(train_ds, IterableDataset) or "sampler" in loader_kwargs
        # An empty set is refused when the fit starts, with a better message than the sampler's.
        training = {"shuffle": not own_order and len(train_ds) > 0, "drop_last": True, **loader_kwargs}
        rest = {k: v for k, v in loader_kwargs.items() if k not in ("shuffle", "drop_last", "sampler")}
        valid_dl, test_dl = (None if ds is None else DataLoader(ds, val_bs or bs, **rest) for ds in (valid_ds, test_ds))
        return cls(DataLoader(train_ds, bs, **training), valid_dl, test_dl, dl_tfms)

    @property
    def train_ds(self) -> Any:
        """The training loader's dataset."""
        return getattr(self.train_dl, "dataset", None)

    @property
    def valid_ds(self) -> Any:
        """The validation loader's dataset."""
        return getattr(self.valid_dl, "dataset", None)

    def transforms(self, train: bool) -> list[Callable[[Any], Any]]:
        """The transforms of a training batch, or of any other."""
        chosen = self.dl_tfms
        if isinstance(chosen, Mapping):
            chosen = chosen.get("train" if train else "valid")
        return [chosen] if callable(chosen) else listify(chosen)
