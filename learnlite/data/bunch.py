"""The loaders of a job."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, overload

from fastcore.basics import listify
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .own import MadeOnRank

Loader = Iterable[Any]
Loaders = Loader | Mapping[str, Loader]
Transforms = Callable[[Any], Any] | Iterable[Callable[[Any], Any]] | None
LoaderT = TypeVar("LoaderT", bound=Loader)


class _OwnBatches(list[Any]):
    """A list that can carry the mark of `own_share`."""


@overload
def own_share(loader: LoaderT) -> LoaderT: ...
@overload
def own_share(loader: Callable[[int, int], Loader]) -> Loader: ...
def own_share(loader: Any) -> Any:
    """A copy of `loader`, marked as this rank's own share of the data, so that it is not sharded.

    A function `fn(rank, size)` makes that loader on each rank, as a notebook needs.
    Ranks may hold different numbers of batches, or none.
    """
    if callable(loader) and not isinstance(loader, Iterable):
        return MadeOnRank(loader)
    marked: Any = _OwnBatches(loader) if isinstance(loader, list | tuple) else copy.copy(loader)
    marked.learnlite_own_share = True
    return marked


def is_own_share(loader: Loader) -> bool:
    """Whether `own_share` marked this loader."""
    return getattr(loader, "learnlite_own_share", False)


def check_loader(loader: object, name: str) -> None:
    """Refuse what cannot be read batch by batch, again and again."""
    if isinstance(loader, Mapping):
        raise TypeError(
            f"{name} must be one DataLoader, not a dict. Only validation takes several loaders by name; "
            "to train on several datasets, join them with ConcatDataset."
        )
    if isinstance(loader, list | tuple) and any(isinstance(each, DataLoader) for each in loader):
        raise TypeError(f"{name} is a list of loaders. For several validation sets, pass a dict: {{'name': loader}}.")
    if isinstance(loader, Dataset) or hasattr(loader, "shape") or not isinstance(loader, Iterable):
        raise TypeError(
            f"{name} must be a DataLoader, not {type(loader).__name__}. "
            "Wrap a dataset in DataLoader(dataset, batch_size=…), or use DataBunch.create(train_ds, valid_ds)."
        )
    if isinstance(loader, Iterator) and iter(loader) is loader and not hasattr(loader, "__len__"):
        raise TypeError(f"{name} is an iterator, which one epoch would use up. Pass a DataLoader.")


def named_loaders(loaders: Loaders | None, argument: str) -> dict[str, Loader]:
    """The loaders, checked, by name. A single one has the empty name."""
    if loaders is None:
        return {}
    named = dict(loaders) if isinstance(loaders, Mapping) else {"": loaders}
    for name, loader in named.items():
        if not isinstance(name, str):
            raise TypeError(f"The names of validation sets are strings, not {name!r}.")
        check_loader(loader, f"{argument}[{name!r}]" if name else argument)
    return named


class DataBunch:
    """Training, validation and test loaders, and the transforms of their batches.

    `valid_dl` may be a dict of loaders by name, which `valid_dls` holds; the attribute `valid_dl` is the first.
    `dl_tfms` are functions from batch to batch, run once it is on the device. Give a list for all
    loaders, or `{"train": […], "valid": […]}`.
    """

    valid_dls: Mapping[str, Loader] = {}

    def __init__(
        self,
        train_dl: Loader,
        valid_dl: Loaders | None = None,
        test_dl: Loader | None = None,
        dl_tfms: Transforms | Mapping[str, Transforms] = None,
    ) -> None:
        check_loader(train_dl, "train_dl")
        if test_dl is not None:
            check_loader(test_dl, "test_dl")
        self.train_dl, self.test_dl, self.dl_tfms = train_dl, test_dl, dl_tfms
        self.valid_dls = named_loaders(valid_dl, "valid_dl")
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

        def loader(dataset: Any) -> Any:
            return None if dataset is None else DataLoader(dataset, val_bs or bs, **rest)

        by_name = isinstance(valid_ds, dict) and all(isinstance(name, str) for name in valid_ds)
        valid_dl = {name: loader(each) for name, each in valid_ds.items()} if by_name else loader(valid_ds)
        return cls(DataLoader(train_ds, bs, **training), valid_dl, loader(test_ds), dl_tfms)

    @property
    def valid_dl(self) -> Any:
        """The first validation loader, or None. Assigning a loader replaces that one, and a dict or None all."""
        return next(iter(self.valid_dls.values()), None)

    @valid_dl.setter
    def valid_dl(self, loaders: Loaders | None) -> None:
        if self.valid_dls and loaders is not None and not isinstance(loaders, Mapping):
            loaders = {**self.valid_dls, next(iter(self.valid_dls)): loaders}
        self.valid_dls = named_loaders(loaders, "valid_dl")

    @property
    def train_ds(self) -> Any:
        """The training loader's dataset."""
        return getattr(self.train_dl, "dataset", None)

    @property
    def valid_ds(self) -> Any:
        """The validation loader's dataset."""
        return getattr(self.valid_dl, "dataset", None)

    def loaders_and_datasets(self) -> list[Any]:
        """Those of training and validation."""
        loaders = [self.train_dl, *self.valid_dls.values()]
        return [*loaders, *(loader.dataset for loader in loaders if hasattr(loader, "dataset"))]

    def transforms(self, train: bool) -> list[Callable[[Any], Any]]:
        """The transforms of a training batch, or of any other."""
        chosen = self.dl_tfms
        if isinstance(chosen, Mapping):
            chosen = chosen.get("train" if train else "valid")
        return [chosen] if callable(chosen) else listify(chosen)
