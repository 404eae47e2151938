"""The `learnlite` command. Only `check` imports torch."""

import sys

from .history import cli as history


def main(argv: list[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] != ["check"]:
        return history.main(argv, {"check": "try a small fit on this machine's devices, or on a launcher's ranks"})
    from . import check

    return check.main(argv[1:])
