"""One pass over a loader for each item's loss, output and target."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from ..base.randomness import private_random_state
from ..base.snapshot import Snapshot
from ..base.swapping import swapped
from ..base.torch_private import reads_as_torch_does
from ..base.world import current_world
from ..data import plan
from ..data.batches import count_items, digest, leaves, map_leaves, spread, to_device
from ..data.bunch import Loader, check_loader, is_own_share
from ..data.fetch import KEPT_OPTIONS, load_items
from ..data.shard import unsharded
from ..loop.steps import ComputeLoss, first_loss
from ..scores.merging.results import read_loss, split_outputs
from ..scores.merging.torch_losses import is_torch_loss
from .results import Interpretation

if TYPE_CHECKING:
    from ..learner import Learner


def interpret(learn: "Learner", dl: Loader | None, classes: Sequence[object] | None, local: bool) -> Interpretation:
    """What `Learner.interpret` returns."""
    loader: Any = learn.data.valid_dl if dl is None else dl
    if loader is None:
        raise ValueError("There is no validation loader. Pass a loader as dl, or give the DataBunch one.")
    loader = unsharded(loader)
    check_loader(loader, "dl")
    compute_loss = first_loss(learn)
    if compute_loss is None and _loss_reads_model(learn):
        compute_loss = partial(_model_then_loss, learn.loss_func)
    keys = _dataset_indices(loader)
    if keys == []:
        raise ValueError("The loader has no items to interpret.")
    if keys is not None:  # a loader of our own, so that each row is sure to be the item that a plot shows
        size = 1 if compute_loss else loader.batch_size or len(next(iter(loader.batch_sampler)))
        options = {name: getattr(loader, name) for name in KEPT_OPTIONS}
        loader = DataLoader(loader.dataset, size, sampler=keys, **options)
    elif compute_loss:
        raise ValueError(
            "interpret calls a loss that uses the model on one item at a time, so it needs a DataLoader that makes "
            "batches from a dataset with numbered items. Pass such a loader as dl."
        )
    if compute_loss:
        (losses, outputs, targets), _ = learn.get_preds(loader, local=local, forward=partial(_of_item, compute_loss))
    else:
        outputs, targets = learn.get_preds(loader, local=local)
        losses = _item_losses(learn, outputs, targets)
    if classes is None:
        classes = _class_names(getattr(loader, "dataset", None))
    elif isinstance(classes, Mapping):  # such as Hugging Face's id2label
        classes = [classes[index] for index in range(len(classes))]
    untouched = None if learn.data.transforms(train=False) else targets
    fetch = partial(_from_stream, loader, untouched) if keys is None else partial(load_items, loader)
    indices = torch.arange(len(losses)) if keys is None else torch.tensor(keys)
    return Interpretation(losses, indices, _scores_in(outputs), targets, classes, fetch)


def _loss_reads_model(learn: "Learner") -> bool:
    """Whether the `loss_func` can reach the model, which may keep a term of its latest batch, as a VAE does."""
    owners = {id(each) for each in (learn, *learn.bare_model.modules())}
    return not is_torch_loss(learn.loss_func) and any(
        id(each) in owners for each in Snapshot([learn.loss_func]).objects
    )


def _model_then_loss(loss_func: Callable[..., Any], model: nn.Module, batch: Any) -> tuple[Any, Any, Any]:
    output = model(*spread(batch[0]))
    return loss_func(output, *spread(batch[1])), output, batch[1]


def _dataset_indices(loader: Any) -> list[int] | None:
    """Of the items that the loader reads, ascending; None if it does not make batches from numbered items."""
    indexed = reads_as_torch_does(loader) and not isinstance(loader.dataset, IterableDataset)
    if not indexed or loader.batch_sampler is None or is_own_share(loader):
        return None
    with private_random_state(0):
        keys = plan.draw(loader).keys.tolist()
    return sorted(set(map(int, keys))) if all(hasattr(key, "__index__") for key in keys) else None


@torch.no_grad()
def _item_losses(learn: "Learner", outputs: Any, targets: Any) -> Tensor:
    """The `loss_func` of each row by itself, which needs no `reduction="none"`."""
    parts = leaves((outputs, targets))
    rows = {len(part) if isinstance(part, Tensor) and part.ndim else None for part in parts if part is not None}
    if targets is None or len(rows) != 1 or None in rows:
        raise ValueError(
            "interpret needs outputs and targets that are tensors of one shape with a row per item. "
            "For any other form, give the learner a compute_loss."
        )
    device = next((p.device for p in learn.bare_model.parameters()), learn.device)  # the loss is where the model is

    def loss_of(index: int) -> Tensor:
        output, target = to_device(map_leaves(lambda x: _row(x, index), (outputs, targets)), device)
        return _as_one_number(learn.loss_func(output, *spread(target)))

    with swapped(learn.world, "alone", True), private_random_state(0):
        return torch.cat([loss_of(index) for index in range(rows.pop() or 0)]).cpu()


def _row(column: Tensor | None, index: int) -> Tensor | None:
    if column is None:
        return None
    row = column[index : index + 1]
    return row.float() if row.dtype in (torch.float16, torch.bfloat16) else row  # as autocast would for a loss


def _of_item(compute_loss: ComputeLoss, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, output and target of a batch of one item. Scores for each token or pixel would not fit in memory."""
    with swapped(current_world(), "alone", True):  # `gather_batch` must not add other ranks' items
        loss, rest = split_outputs(compute_loss(model, batch), batch)
    number, (output, target) = _as_one_number(loss), rest or (None, None)

    def flat(x: Any) -> Tensor:
        is_one_row = isinstance(x, Tensor) and (x.ndim < 2 or x.shape[:-1] == (1,))
        return x.reshape(1, -1) if is_one_row else number.new_empty(1, 0)

    return number, flat(_scores_in(output)), flat(target)


def _as_one_number(returned: Any) -> Tensor:
    if returned is None:
        raise ValueError("interpret needs each item's loss, but the model gives none in eval mode.")
    loss = read_loss(returned, (), training=False).loss
    return getattr(loss, "value", loss).detach().reshape(1)


def _scores_in(output: Any) -> Any:
    """The logits of an output that has them by that name, or else its first part."""
    if isinstance(output, Mapping):
        return output.get("logits")
    return output[0] if isinstance(output, tuple | list) and output else output


def _class_names(dataset: Any) -> Sequence[object] | None:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return getattr(dataset, "classes", None)


def _from_stream(loader: Loader, targets: Any, places: Sequence[int]) -> list[Any]:
    """The items at these places, from a second reading, which must agree with the `targets` of the first."""
    if is_own_share(loader):
        raise ValueError("The items of an own_share loader are on several ranks. Pass a loader of all items as dl.")

    def row(batch: Any, index: int) -> Any:
        return map_leaves(lambda column: column[index], batch)

    rows = (row(batch, index) for batch in loader for index in range(count_items(batch)))
    found = {place: item for place, item in enumerate(islice(rows, max(places) + 1)) if place in places}
    if isinstance(targets, Tensor) and any(digest(item[1]) != digest(targets[i]) for i, item in found.items()):
        raise ValueError("The loader gives its items in another order each time. Pass one that does not shuffle.")
    return [found[place] for place in places]
