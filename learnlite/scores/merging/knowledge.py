"""What the ranks have found out about one loss. All hold the same trials, and so reach the same formulas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from ...base.world import World
from .evidence import Trial, Unmergeable, assume, derive
from .formula import Formula
from .trace import Form, Key, Trace, in_order
from .trials import Batch, NoTrial, Subject, joint_trial, own_trials, portable

Situation = frozenset[Form]
"""The forms that the ranks' losses have in one step."""
MAX_RANKS = 8
"""How many ranks' batches go into the trials of one step."""
MAX_TRIALS = 32


@dataclass
class Part:
    """A batch that counts, and the trace of its loss."""

    batch: Batch
    trace: Trace


class Knowledge:
    """Every method but `form` is called by all ranks together, each with its own `parts`."""

    def __init__(self, subject: Subject, world: World) -> None:
        self.subject, self.world = subject, world
        self.trials: list[Trial] = []
        self.cuts: set[Key] = set()
        self.known: dict[Situation, list[Formula]] = {}
        self.obstacle = ""  # why the latest trial could not be run

    def form(self, trace: Trace) -> Form:
        return trace.form(self.cuts)

    def formulas(self, parts: Sequence[Part], recheck: bool) -> tuple[Situation, list[Formula]]:
        """This step's situation, and its formulas: none if the ranks took unrelated branches by chance."""
        ranks = self._forms(parts)
        situation = frozenset(chain(*ranks))
        known = self.known.get(situation, [])
        surprised = any(not formula.expects(part.trace) for formula in known for part in parts)
        recheck = self.world.any(recheck or surprised)
        if situation in self.known and not recheck:
            return situation, known
        if recheck or (len(situation) == 1 and not self._showing(situation)):
            place = sum(map(bool, ranks[: self.world.rank]))
            self.try_alone([part.batch for part in parts], place < MAX_RANKS or surprised)
        # A rank with a few items may not see whether the loss compares items, nor one with one form how forms combine.
        few_items = not self.world.any(any(part.batch.items > 3 for part in parts))
        unseen_mix = len(situation) > 1 and not self._showing(situation)
        if unseen_mix or (few_items and sum(map(len, ranks)) > 1):
            self._try_together(parts, ranks, max(2, len(situation)))
        situation = frozenset(chain(*self._forms(parts)))  # the trials may have found new cuts
        self.known[situation] = self._derive(situation) or self._assume(parts)
        return situation, self.known[situation]

    def try_alone(self, batches: Sequence[Batch], trying: bool) -> None:
        """Trials on the first of the own `batches` of each rank that is `trying`."""
        self._add(lambda: own_trials(self.subject, self.world, batches[0]), trying and bool(batches))

    def other_branch(self, situation: Situation, parts: Sequence[Part]) -> list[Formula]:
        """More formulas, after the merged numbers took a branch that none of the known ones has."""
        trial = self._try_together(parts, self._forms(parts), MAX_RANKS)
        if trial is None:
            raise Unmergeable(f"it branches on a number of the whole batch, and {self.obstacle}")
        self.known[situation].append(derive(trial, self.trials, self.cuts))
        return self.known[situation][-1:]

    def _forms(self, parts: Sequence[Part]) -> list[list[Form]]:
        return self.world.gather([self.form(part.trace) for part in parts], "the form of the loss")

    def _add(self, run: Callable[[], list[Trial]], trying: bool) -> list[Trial]:
        """Run a trial on the ranks that are `trying`, and tell all. One that shows a difference raises."""
        outcome: list[Trial] | str = []
        if trying:
            try:
                outcome = run()
            except NoTrial as error:
                outcome = str(error)
        outcomes = self.world.gather(outcome, "the check of the loss")
        new = [trial for each in outcomes if isinstance(each, list) for trial in each]
        self.obstacle = "" if new else next((each for each in outcomes if isinstance(each, str)), "")
        self.trials = (new + self.trials)[:MAX_TRIALS]
        for trial in new:
            derive(trial, self.trials, self.cuts)
        return new

    def _try_together(self, parts: Sequence[Part], ranks: list[list[Form]], most: int) -> Trial | None:
        """A trial on the batches of a few ranks, among which each form occurs."""
        having = [rank for rank, forms in enumerate(ranks) if forms]
        first_of = {form: rank for rank in reversed(having) for form in ranks[rank]}
        chosen = sorted(list(dict.fromkeys([*first_of.values(), *having]))[: min(most, MAX_RANKS)])
        own = [portable(part.batch) for part in parts] if self.world.rank in chosen else []
        batches = list(chain(*self.world.gather(own, "the check of the loss")))
        trying = self.world.rank == chosen[0]
        new = self._add(lambda: joint_trial(self.subject, self.world, parts[0].batch, batches), trying)
        return new[0] if new else None

    def _showing(self, situation: Situation) -> list[Trial]:
        """The trials whose parts, or whose whole batch, took just these forms."""
        return [
            trial
            for trial in self.trials
            if situation in ({self.form(trial.whole)}, {self.form(part) for part in trial.parts})
        ]

    def _derive(self, situation: Situation) -> list[Formula]:
        """One formula for each side that the whole batches took at their branches; a settled one if there is one."""
        by_branch: dict[object, Formula] = {}
        for trial in self._showing(situation):
            formula = derive(trial, self.trials, self.cuts)
            branch = tuple((guard.key, guard.value) for guard in formula.guards)
            if branch not in by_branch or (formula.settled and not by_branch[branch].settled):
                by_branch[branch] = formula
        return list(by_branch.values())

    def _assume(self, parts: Sequence[Part]) -> list[Formula]:
        """For forms that no trial has shown: the fullest one's formula, if it holds all the others' reductions."""
        own = {self.form(part.trace): part.trace.on_host() for part in parts}
        traces = {
            form: trace for rank in self.world.gather(own, "the form of the loss") for form, trace in rank.items()
        }
        lone_losses = all(trace.root.operands and trace.root.operands[0].reduction for trace in traces.values())
        if self.obstacle and not (lone_losses and len(traces) == 1):
            raise Unmergeable(f"it could not be checked, as {self.obstacle}")
        formulas = [assume(trace, self.trials) for trace in traces.values()]
        reductions = [{node.key for node in in_order([each.template.root]) if node.reduction} for each in formulas]
        return [formula for formula, own in zip(formulas, reductions) if own == set().union(*reductions)][:1]
