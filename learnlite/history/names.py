"""What the name of a score says about it."""

import re
from collections.abc import Iterable

RESERVED = ("epoch", "train_loss", "valid_loss", "time")
_LOWER = re.compile(r"loss|err(or)?s?\b|perplex|dist|entropy|diverg|\b(r?msl?e|ma[p]?e|l1|l2|nll|ppl|wer|cer|fid|kl)\b")


def higher_is_better(name: str) -> bool:
    """True unless the name is that of a loss, an error or a distance."""
    return not _LOWER.search(name.lower().replace("_", " "))


def score_names(metrics: Iterable[str]) -> list[str]:
    """`valid_loss`, then the metrics, numbered where a name is taken."""
    names = list(RESERVED)
    for metric in metrics:
        numbered = (f"{metric}_{n}" if n > 1 else metric for n in range(1, len(names) + 2))
        names.append(next(name for name in numbered if name not in names))
    return ["valid_loss", *names[len(RESERVED) :]]
