"""Which callbacks are part of a job, and which only watch it."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace

from torch import nn

from ...loop.callback import Callback
from .bytecode import Reading, Write
from .functions import HOOKS, Code, code_of, is_users, unwrapped
from .objects import Describer

BAGS = (dict, list, SimpleNamespace, argparse.Namespace, FunctionType, type)


@dataclass
class Hooks:
    """All that a callback's hooks reach. What they write to outside matters only if the job reads it."""

    reading: Reading = field(default_factory=Reading)
    entries: list[tuple[object, str]] = field(default_factory=list)  # a bag, and its attribute or key if known

    @property
    def write_outside(self) -> bool:
        """Whether they leave anything where a job could read it."""
        return bool(self.entries or self.reading.rebound or self.reading.on_learner)

    def reach(self, job: Describer) -> bool:
        """Whether they write to something that `job` has described."""
        read = any(id(bag) in job.reached and (not name or name in job.mentioned) for bag, name in self.entries)
        return read or bool(self.reading.rebound & job.variables or self.reading.on_learner & job.mentioned)


def hooks_of(callback: Callback) -> Hooks:
    """Follows the functions and helpers that the callback holds too."""
    hooks, seen = Hooks(), set()
    total = hooks.reading
    queue: list[object] = [callback]
    for each in queue:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, partial):
            queue += [each.func, *each.args, *each.keywords.values()]
        elif isinstance(each, MethodType):
            queue.append(each.__func__)
        elif each is callback or _is_helper(each):
            code = code_of(each, HOOKS if each is callback else {"__call__", *total.methods}, each is callback)
            total.add(code.reading)
            for write in code.reading.writes:
                objects = list(_along(write, each, code))
                if len(objects) == len(write.path) and all(_is_bag(one) or one is each for one in objects):
                    hooks.entries.append((objects[-1], write.name))
                elif write.of_attribute:
                    total.acts = True
            held = getattr(each, "__dict__", {})
            queue += [*code.values.values(), *(held[name] for name in held if name in (*HOOKS, *total.names))]
    return hooks


def changes_training(callback: Callback) -> bool:
    """Whether a callback is part of any job that it is in."""
    if callback.changes_training is not None:
        return callback.changes_training
    reading = hooks_of(callback).reading
    leaves_another_mode = ("eval" in reading.methods) != ("train" in reading.methods)
    return reading.acts or leaves_another_mode or _sets_a_setting(callback, reading.on_learner)


def _sets_a_setting(callback: Callback, names: set[str]) -> bool:
    """Whether any of these attributes is the learner's own, and no note that the callback leaves there."""
    if not names or not hasattr(callback, "learn"):
        return bool(names)
    kind = type(callback.learn)
    own = code_of(kind, dir(kind), libraries=True).reading
    return not names.isdisjoint({*dir(kind), *own.names, *own.written})


def _along(write: Write, owner: object, code: Code) -> Iterator[object]:
    """The objects on the way to what is written to, as far as they exist yet."""
    held = {**code.values, "self": owner}
    for name in write.path:
        if name not in held:
            return
        yield held[name]
        held = {**vars(type(held[name])), **getattr(held[name], "__dict__", {})}


def _is_bag(thing: object) -> bool:
    """Whether it only holds values, unlike a layer, a transform or a library's object."""
    return isinstance(thing, BAGS) or (all(map(is_users, type(thing).__mro__[:-1])) and not _computes(thing))


def _computes(thing: object) -> bool:
    return callable(thing) or hasattr(thing, "__getitem__") or hasattr(thing, "__iter__")


def _is_helper(thing: object) -> bool:
    if isinstance(thing, FunctionType):
        return is_users(unwrapped(thing))
    return not isinstance(thing, type | nn.Module) and is_users(type(thing))
