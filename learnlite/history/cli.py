"""The `learnlite` command."""

import argparse
import csv
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .compare import earlier_runs, read_runs, result
from .history import History
from .logged import logged_groups, logged_table
from .read import read_history
from .settings import differences
from .table import aligned_table, duration_text, score_text, shortened


def main(argv: list[str] | None = None, others: dict[str, str] | None = None) -> int:
    """Show or plot history folders. `others` are the caller's own subcommands, for the help text."""
    parser = argparse.ArgumentParser(prog="learnlite", description="Show or plot the history of a run.")
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("show", help="print the table of a run, or a line for each of several")
    form = show.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="as CSV")
    form.add_argument("--json", action="store_true", help="as JSON, with the run's description")
    plot = commands.add_parser("plot", help="plot a run, or compare several")
    for command in show, plot:
        command.add_argument("folders", metavar="DIR", nargs="+")
        command.add_argument("--all", action="store_true", help="with each folder's earlier runs")
        command.add_argument("--logged", metavar="NAME", action="append", help="pick logged values; * is a wildcard")
    plot.add_argument("--label", dest="labels", metavar="TEXT", action="append", help="once for each run, in order")
    plot.add_argument("-o", "--output", metavar="FILE", default="history.png", help="default: %(default)s")
    plot.add_argument("--ranks", action="store_true", help="show the ranks of one run side by side")
    for name, text in (others or {}).items():
        commands.add_parser(name, help=text)
    args = parser.parse_args(argv)
    try:
        if args.command == "plot":
            _plot(args)
        elif args.all or len(args.folders) > 1:
            _show_several(args)
        else:
            _show(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError) as error:
        print("learnlite:", *str(error).splitlines(), file=sys.stderr)
        return 1
    return 0


def _show(args: argparse.Namespace) -> None:
    history = read_history(args.folders[0], per_rank=False)
    logged = _pick_logged([history], args.logged)
    if args.json:
        print(json.dumps(_as_json(history, logged), indent=1))
    elif args.csv:
        if args.logged:
            rows = [(name, *row) for name in logged for row in zip(*(each.tolist() for each in history.logged[name]))]
            _write_csv(dict(zip(("name", "batch", "value"), zip(*rows))))
        else:
            _write_csv({name: values.tolist() for name, values in history.columns.items()})
        if not history.finished:
            print(f"learnlite: {history.summary()}", file=sys.stderr)
    else:
        print(history)
        if logged:
            print(f"\n{logged_table(history, logged)}")
        if earlier := earlier_runs(args.folders[0]):
            print(f"--all compares it with the {len(earlier)} earlier run(s) in this folder.")


def _show_several(args: argparse.Namespace) -> None:
    """A line per run: the settings that differ, its results, and how it ended."""
    runs = read_runs(args.folders, args.all, per_rank=False)
    histories = [history for _, history in runs]
    logged = _pick_logged(histories, args.logged or [])
    if args.json:
        print(json.dumps([{"name": name, **_as_json(history, logged)} for name, history in runs], indent=1))
        return
    scores = dict.fromkeys(name for history in histories for name in history.names)
    results = dict(result(histories, name) for name in ["train_loss", *scores])
    for name in logged:
        last = [float(each.logged[name][1][-1]) if name in each.logged else math.nan for each in histories]
        results[f"last logged {name}"] = last
    seconds = [float(history["time"].sum()) for history in histories]
    names, statuses = [name for name, _ in runs], [history.run["status"] for history in histories]
    settings = {
        f"hparams.{name}" if name in ("run", "time", "status") else name: values
        for name, values in differences([history.run for history in histories]).items()
    }
    if args.csv:
        _write_csv({"run": names, **settings, **results, "time": seconds, "status": statuses})
        return
    texts = {name: list(map(shortened, values)) for name, values in settings.items()}
    texts |= {name: list(map(score_text, values)) for name, values in results.items()}
    print(aligned_table({"run": names, **texts, "time": list(map(duration_text, seconds)), "status": statuses}))


def _pick_logged(histories: Sequence[History], patterns: Sequence[str] | None) -> list[str]:
    return [name for group in logged_groups(histories, patterns) for name in group]


def _as_json(history: History, names: Sequence[str]) -> dict[str, object]:
    columns = {name: _numbers(values.tolist()) for name, values in history.columns.items()}
    rows = [dict(zip(columns, row)) for row in zip(*columns.values())]
    logged = {
        name: {"steps": steps.tolist(), "values": _numbers(values.tolist())}
        for name, (steps, values) in history.logged.items()
        if name in names
    }
    return {"run": history.run, "epochs": rows, "logged": logged}


def _numbers(values: Iterable[float]) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values]


def _write_csv(columns: Mapping[str, Sequence[object]]) -> None:
    def cell(value: object) -> object:
        # A spreadsheet would run text that starts like a formula.
        formula = isinstance(value, str) and re.match(r"[=+@\t\r]|-(?!(\d[\d.]*(e[+-]\d+)?)?$)", value)
        return f"'{value}" if formula else value

    rows = [list(columns), *zip(*columns.values())]
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(cell, row) for row in rows)


def _plot(args: argparse.Namespace) -> None:
    from .plots import plot_metrics, plot_ranks  # matplotlib would triple the time of `show`

    if not args.ranks:
        figure = plot_metrics(args.folders, labels=args.labels, earlier=args.all, logged=args.logged)
    elif args.all or len(args.folders) > 1:
        raise ValueError("--ranks takes one folder.")
    else:
        figure = plot_ranks(args.folders[0])
    figure.savefig(Path(args.output).expanduser())
