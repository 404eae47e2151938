"""What the name of a score says about it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

RESERVED = ("epoch", "step", "train_loss", "valid_loss", "time")
_LOWER = re.compile(
    r"(loss(es)?|err(or)?s?|perplexity|ppl|distance|divergence|cross entropy|brier"
    r"|r?msl?e|mae|s?mape|l1|l2|nll|bce|wer|cer|fid|kid|kld?|ece|lpips)"
)
_HIGHER = re.compile(
    r"(acc(uracy)?|f1|f ?beta|precision|recall|sensitivity|specificity|auc|auroc|auprc|ap|map|m?iou|dice|jaccard"
    r"|r2|psnr|ssim|bleu|rouge[l\d]?|mcc|matthews corrcoef|kappa|ndcg|mrr|exact match)"
)
_QUALIFIERS = re.compile(
    r"( (\d+|top\d*|at|k|score|rate|index|coef\w*|mean|macro|micro|weighted|multi|metric|fn|func))+$"
)
_INVERTED = re.compile(r"\b(neg|negative|minus|inv|inverse)\b")


def higher_is_better(name: str) -> bool | None:
    """None unless the name makes it sure. Its last word decides: `dice_loss` is a loss, and `loss_drop` unknown."""
    words = _QUALIFIERS.sub("", " ".join(re.findall(r"[a-z\d]+", name.lower())))
    if _INVERTED.search(words):
        return None
    if re.search(rf"\b{_LOWER.pattern}$", words):
        return False
    if re.search(rf"\b{_HIGHER.pattern}$", words) and not re.search(rf"\b{_LOWER.pattern}\b", words):
        return True
    return None


def direction(run: Mapping[str, Any], name: str) -> bool | None:
    """Whether higher is better for a score of `run`: as its metric declared, or else as its name says."""
    declared = run.get("higher_is_better")
    own = declared.get(name) if isinstance(declared, dict) else None
    return own if isinstance(own, bool) else higher_is_better(name)


def score_names(metrics: Iterable[str]) -> list[str]:
    """`valid_loss`, then the metrics, numbered where a name is taken."""
    names = list(RESERVED)
    for metric in metrics:
        numbered = (f"{metric}_{n}" if n > 1 else metric for n in range(1, len(names) + 2))
        names.append(next(name for name in numbered if name not in names))
    return ["valid_loss", *names[len(RESERVED) :]]
