"""Which logged values to show, and which of them belong together."""

import re
from collections.abc import Sequence

import numpy as np

from .history import History
from .table import aligned_table, score_text


def logged_groups(histories: Sequence[History], patterns: str | Sequence[str] | None = None) -> list[list[str]]:
    """The logged names that match a pattern, or all. One such as `kl` leads its namesakes, such as `valid_kl`."""
    names = dict.fromkeys(name for history in histories for name in history.logged)
    per_row = {
        name
        for history in histories
        for name, (steps, _) in history.logged.items()
        if name.startswith("valid_") or np.isin(steps, history.timings["last_batch"]).all()
    }
    groups = {name: [name] for name in sorted(names, key=lambda name: "/" in name)}  # large families come last
    for name in names:
        # A validation set's name may hold underscores too.
        endings = (name[match.end() :] for match in re.finditer("_", name))
        leaders = [each for each in endings if each in names and each not in per_row]
        if leaders and name in per_row:
            groups[leaders[0]] += groups.pop(name)
    if patterns is None:
        return list(groups.values())
    picked: set[str] = set()
    for pattern in np.atleast_1d(patterns).tolist():
        expression = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
        if not (found := set(filter(expression.fullmatch, names))):
            raise ValueError(f"Nothing was logged as {pattern!r}. Logged are: {', '.join(names) or 'no values'}.")
        picked |= found
    return [group for group in groups.values() if picked.intersection(group)]


def logged_table(history: History, names: Sequence[str]) -> str:
    """A line of text for each of the `names`."""
    series = [history.logged[name] for name in names]
    return aligned_table(
        {
            "logged": names,
            "values": [str(len(steps)) for steps, _ in series],
            "last batch": [str(steps[-1]) for steps, _ in series],
            "last": [score_text(values[-1]) for _, values in series],
            "lowest": [score_text(np.fmin.reduce(values)) for _, values in series],
            "highest": [score_text(np.fmax.reduce(values)) for _, values in series],
        }
    )
