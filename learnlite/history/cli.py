"""The `learnlite` command."""

import argparse
import csv
import json
import math
import os
import sys
from pathlib import Path

from .history import History
from .read import read_history


def main(argv: list[str] | None = None, others: dict[str, str] | None = None) -> int:
    """Show or plot history folders. `others` are the caller's own subcommands, for the help text."""
    parser = argparse.ArgumentParser(prog="learnlite", description="Show or plot the history of a run.")
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("show", help="print the epoch table of a run")
    show.add_argument("folder", metavar="DIR")
    form = show.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="as CSV")
    form.add_argument("--json", action="store_true", help="as JSON, with the run's description")
    plot = commands.add_parser("plot", help="plot a run, or compare several")
    plot.add_argument("folders", metavar="DIR", nargs="+")
    plot.add_argument("-o", "--output", metavar="FILE", default="history.png", help="default: %(default)s")
    plot.add_argument("--ranks", action="store_true", help="show the ranks of one run side by side")
    for name, text in (others or {}).items():
        commands.add_parser(name, help=text)
    args = parser.parse_args(argv)
    try:
        if args.command == "show":
            _show(args)
        else:
            _plot(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError) as error:
        print("learnlite:", *str(error).splitlines(), file=sys.stderr)
        return 1
    return 0


def _show(args: argparse.Namespace) -> None:
    history = read_history(args.folder, per_rank=False)
    if args.json:
        epochs = [{k: v if math.isfinite(v) else None for k, v in row.items()} for row in _rows(history)]
        print(json.dumps({"run": history.run, "epochs": epochs}, indent=1))
    elif args.csv:
        # A spreadsheet would run a name that starts like a formula.
        header = [f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name for name in history]
        csv.writer(sys.stdout, lineterminator="\n").writerows([header, *(row.values() for row in _rows(history))])
        if not history.finished:
            print(f"learnlite: {history.summary()}", file=sys.stderr)
    else:
        print(history)


def _rows(history: History) -> list[dict[str, float]]:
    columns = history.columns
    return [dict(zip(columns, row)) for row in zip(*(values.tolist() for values in columns.values()))]


def _plot(args: argparse.Namespace) -> None:
    from .plots import plot_metrics, plot_ranks  # matplotlib would triple the time of `show`

    if args.ranks and len(args.folders) > 1:
        raise ValueError("--ranks takes one folder.")
    figure = plot_ranks(args.folders[0]) if args.ranks else plot_metrics(args.folders)
    figure.savefig(Path(args.output).expanduser())
