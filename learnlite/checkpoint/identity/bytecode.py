"""What a function's bytecode shows. It needs no source, so a cell, a script and a rank all read the same."""

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

from ...loop.state import FLAGS, VALUES
from .instructions import VARIABLES, Instructions, dropped_calls, instructions_of, is_attribute, is_variable, within

GROWING = {"append", "appendleft", "extend", "add", "update", "setdefault", "insert", "pop", "clear"}
STEERING = {"step", "zero_grad", "backward", "freeze", "freeze_to", "unfreeze", "load_state_dict"}
TRAINED = {"learn", "model", "bare_model", "opt", "opts", "optimizer", "param_groups", "loss_func", "dataset", "grad"}
PARTS = TRAINED - {"learn", "grad"} | {"train_ds"}
HARMLESS = GROWING - {"update"} | {"train", "eval", "to", "cpu", "cuda", "forward", "save", "save_pretrained"}
"""To call any other method of one of the `PARTS`, and not for its result, is to change that part."""
WEIGHTS = {"parameters", "named_parameters", "param_groups", "state_dict", "grad", "weight"}
MAKING = ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_", "LIST_", "DICT_", "FORMAT_", "END_FOR")
OPERATORS = ("BINARY_OP", "COMPARE_OP", "IS_OP", "CONTAINS_OP")


@dataclass(frozen=True)
class Write:
    """`a.b.c = 1` and `a.b["c"] = 1` have the path `a`, `b` and the name `c`. That of `a.append(1)` is empty."""

    path: tuple[str, ...]
    name: str
    of_attribute: bool


@dataclass
class Reading:
    """What only prints, waits or ends the fit is left out of all of this."""

    tokens: list[str] = field(default_factory=list)  # what it computes, whatever its layout and local names
    names: set[str] = field(default_factory=set)  # the attributes and strings that it mentions
    variables: set[str] = field(default_factory=set)  # those that it takes from outside
    arguments: set[str] = field(default_factory=set)  # those that it uses, and its local variables
    written: set[str] = field(default_factory=set)  # the attributes and outer variables that it changes
    sources: set[tuple[str, str]] = field(default_factory=set)  # an attribute, and a name in what it is set to
    methods: set[str] = field(default_factory=set)  # those that it calls
    writes: set[Write] = field(default_factory=set)  # to objects that it holds or takes from outside
    rebound: set[str] = field(default_factory=set)  # the outer variables that it assigns to
    on_learner: set[str] = field(default_factory=set)  # the attributes of the learner that it sets
    returns: bool = False  # anything but None
    acts: bool = False  # as a hook, it could change the training

    def add(self, other: "Reading") -> None:
        """Take in the reading of another function."""
        self.tokens += other.tokens
        self.names |= other.names
        self.variables |= other.variables
        self.arguments |= other.arguments
        self.written |= other.written
        self.sources |= other.sources
        self.methods |= other.methods
        self.writes |= other.writes
        self.rebound |= other.rebound
        self.on_learner |= other.on_learner
        self.returns |= other.returns
        self.acts |= other.acts


@lru_cache(4096)
def read(code: CodeType) -> Reading:
    """The reading of a function and of those that it defines."""
    ops = instructions_of(code)
    reading = Reading(tokens=[token for op in ops if (token := _token(op, code))])
    for op in ops:
        if op.opname in VARIABLES:
            reading.variables.add(op.argval)
        elif is_variable(op):
            reading.arguments.update(op.argval if isinstance(op.argval, tuple) else [op.argval])
        elif is_attribute(op) or (op.opname == "LOAD_CONST" and isinstance(op.argval, str)):
            reading.names.add(op.argval)
        if op.opname == "LOAD_METHOD" or (is_attribute(op) and "NULL|self" in op.argrepr):
            reading.methods.add(op.argval)
    for place, op in enumerate(ops):
        if op.opname == "STORE_ATTR":
            root, *rest = _target(ops, place, code) or [""]
            if [root, *rest][-1] == "learn" and op.argval != "silent":
                reading.on_learner.add(op.argval)
            elif _is_held([root, *rest], code) and op.argval != "silent":
                reading.writes.add(Write((root, *rest), op.argval, not _is_own([root, *rest], {"self"})))
            if root == "self" or root not in code.co_varnames:  # and not a copy that it makes, say
                reading.written.add(op.argval)
                reading.sources.update((op.argval, name) for name in _sources(ops, op))
        elif op.opname == "STORE_GLOBAL" or (op.opname == "STORE_DEREF" and op.argval in code.co_freevars):
            reading.written.add(op.argval)
            reading.rebound.add(op.argval)
        elif op.opname == "STORE_SUBSCR" or (is_attribute(op) and (op.argval in GROWING or _is_in_place(op.argval))):
            target = _target(ops, place, code)
            reading.written.update(target[-1:])
            keys = [each.argval for each in ops if each.opname == "LOAD_CONST" and within(each, op)]
            if _is_held(target, code):
                reading.writes.add(Write(tuple(target), keys[-1] if keys and type(keys[-1]) is str else "", False))
    reading.returns = any(op.opname == "RETURN_VALUE" and not _is_nothing(last) for last, op in zip(ops, ops[1:]))
    reading.acts = _returns_changes(ops, code) or _changes_objects(ops, reading, code) or _steers(ops, reading, code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            reading.add(read(inner))
    return reading


def _token(op: dis.Instruction, code: CodeType) -> str:
    if "_FAST" in op.opname:
        names = op.argval if isinstance(op.argval, tuple) else [op.argval]
        return " ".join(f"#{code.co_varnames.index(name)}" for name in names if name in code.co_varnames)
    if op.opname in VARIABLES or is_attribute(op) or op.opname == "STORE_ATTR":
        return str(op.argval)
    if op.opname in OPERATORS:
        return op.argrepr or f"{op.opname} {op.arg}"
    if op.opname.startswith("UNARY_") or "_IF_" in op.opname:
        return op.opname
    if op.opcode in dis.hasconst or op.opname == "LOAD_SMALL_INT":
        value = _constant(op, code)
        if isinstance(value, frozenset):  # its order changes from process to process
            return repr(sorted(map(repr, value)))
        return "" if value is None or isinstance(value, CodeType) else repr(value)
    return ""


def _returns_changes(ops: Instructions, code: CodeType) -> bool:
    returned = [last for last, op in zip(ops, ops[1:]) if op.opname == "RETURN_VALUE" and not _is_nothing(last)]
    if code.co_name.startswith("on_") and any(not last.opname.startswith("CALL") for last in returned):
        return True
    for before, op, after in zip(ops, ops[1:], ops[2:]):
        looked_up = after.opname == "BINARY_SUBSCR" or after.argrepr == "[]" or before.argval == "get"
        if returned and op.opcode in dis.hasconst and not looked_up:
            value = _constant(op, code)
            keys = value if isinstance(value, tuple) else [value]
            if any(isinstance(key, str) and key in FLAGS + VALUES for key in keys):
                return True
    return False


def _changes_objects(ops: Instructions, reading: Reading, code: CodeType) -> bool:
    """Whether it writes to the learner's parts, or to what a local variable may have taken from them."""
    made, computed = {"self", _own_name(code)}, set()
    for last, op in zip(ops, ops[1:]):
        if op.opname in ("STORE_FAST", "STORE_DEREF") and last.opname.startswith(MAKING):
            made.add(op.argval)
        elif op.opname in ("STORE_FAST", "STORE_DEREF") and last.opname.startswith("CALL"):
            sources = _sources(ops, op)
            if sources[:1] == ["dict"] or not (TRAINED | WEIGHTS) & set(sources):
                computed.add(op.argval)
    borrowed = {*code.co_varnames, *code.co_cellvars} - made
    for place, op in enumerate(ops):
        name = op.argval if is_attribute(op) or op.opname in VARIABLES else ""
        if op.opname == "STORE_ATTR" and op.argval != "silent":
            target = _target(ops, place, code) or [""]
            changes = not (_is_own(target, made) or _is_held(target, code) or target[-1] == "learn")
        elif op.opname == "STORE_SUBSCR":
            target = _target(ops, place, code)
            changes = not target or target[0] in borrowed - computed or bool(TRAINED & set(target))
        elif name in ("load", "apply"):  # files and tables have these too
            changes = bool(TRAINED & set(_target(ops, place, code)))
        elif name in STEERING & reading.methods:
            changes = not any("prof" in part for part in _target(ops, place, code))  # a profiler steps too
        elif _is_in_place(name):
            target = _target(ops, place, code)
            own = target[:1] == ["self"] and not {"data", *TRAINED, *WEIGHTS} & set(target)
            changes = not own and not {"clone", "cpu"} & set(target)
        elif op.opname == "BINARY_OP" and op.argrepr.endswith("="):  # as in `p -= step`
            changes = ops[place + 1].argval in borrowed - computed and bool(WEIGHTS & reading.names)
        elif name == "setattr" and place + 4 < len(ops):
            owner, after = [each for each in ops[place + 1 :] if each.opname != "PUSH_NULL"][:2]
            changes = owner.argval != _own_name(code) or is_attribute(after)
        else:
            changes = name.startswith("register_") and name.endswith("hook")
        if changes:
            return True
    return False


def _steers(ops: Instructions, reading: Reading, code: CodeType) -> bool:
    """Whether it calls a method of the model, the optimizer, the loss or the data for its effect."""
    for call in dropped_calls(ops):
        inside = [place for place, op in enumerate(ops) if within(op, call) and is_attribute(op)]
        for place in inside:
            if _start(ops[place]) != _start(call) or ops[place].argval not in reading.methods - HARMLESS - PARTS:
                continue
            target = _target(ops, place, code)
            is_group = ops[place].argval == "update" and "param_groups" in reading.names and len(target) == 1
            is_last = not any(_start(ops[later]) == _start(call) for later in inside if later > place)
            if is_last and (PARTS & set(target[-2:]) or (is_group and _is_loop_variable(target[0], ops))):
                return True
    return False


def _start(op: dis.Instruction) -> object:
    return op.positions and (op.positions.lineno, op.positions.col_offset)


def _is_loop_variable(name: str, ops: Instructions) -> bool:
    stores = [op.argval for last, op in zip(ops, ops[1:]) if last.opname == "FOR_ITER"]
    return any(name == (each[0] if isinstance(each, tuple) else each) for each in stores)


def _is_own(target: list[str], made: set[str]) -> bool:
    """Whether these names lead to a method's own object, to a class, or to something that it has `made`."""
    root, *rest = target
    return (root in ("cls", "type", *made) or root[:1].isupper()) and not set(rest) - {"__class__"}


def _is_held(target: list[str], code: CodeType) -> bool:
    """Whether these names lead to an object that can be looked at before the function runs."""
    if not target or not target[0] or TRAINED & set(target):
        return False
    return len(target) > 1 if target[0] == "self" else target[0] not in (*code.co_varnames, *code.co_cellvars)


def _target(ops: Instructions, place: int, code: CodeType) -> list[str]:
    """The names that lead to what an instruction works on: `a` and `b` for `a.b.c = 1`, and for `a.b[c] = 1`."""
    inside = [index for index in range(place) if within(ops[index], ops[place])]
    names: list[str] = []
    if inside and not is_variable(ops[inside[0]]):
        inside.insert(0, inside[0] - 1)
    for op in (ops[index] for index in inside or [place - 1]):
        if op.opname == "COPY":  # `+=` reads its target first
            break
        if not names and is_variable(op):
            names.append(op.argval[-1] if isinstance(op.argval, tuple) else op.argval)  # two loads may be fused
        elif names and is_attribute(op):
            names.append(op.argval)
    return ["self", *names[1:]] if names[:1] == [_own_name(code)] else names


def _own_name(code: CodeType) -> str:
    """What a method calls its object."""
    is_method = code.co_qualname.split(".")[-2:-1] not in ([], ["<locals>"])
    return code.co_varnames[0] if is_method and code.co_argcount else "self"


def _sources(ops: Instructions, store: dis.Instruction) -> list[str]:
    """The names in the value that is stored, also where one line sets several attributes."""
    line = [op for op in ops if op.positions and store.positions and op.positions.lineno == store.positions.lineno]
    stores = [op for op in line if op.opname.startswith("STORE_")]
    if len(stores) > 1:
        joining = ("SWAP", "BUILD_TUPLE", "UNPACK_SEQUENCE", "RESUME")
        parts = [op for op in line if op.opname not in joining and not any(within(op, each) for each in stores)]
        values = [op for i, op in enumerate(parts) if not any(within(op, later) for later in parts[i + 1 :])]
        if len(values) != len(stores):
            return []
        place = sorted(stores, key=lambda op: op.positions or ()).index(store)
        line = [op for op in parts if within(op, values[place])]
    return [op.argval for op in line if op.opname in VARIABLES or is_attribute(op)]


def _constant(op: dis.Instruction, code: CodeType) -> object:
    return code.co_consts[op.arg] if op.opname == "KW_NAMES" and op.arg is not None else op.argval


def _is_nothing(op: dis.Instruction) -> bool:
    return (op.opname, op.argrepr) == ("LOAD_CONST", "None") or (op.opname, op.arg) == ("BUILD_MAP", 0)


def _is_in_place(name: str) -> bool:
    """Torch ends the names of such functions with an underscore."""
    return name.endswith("_") and not name.startswith("_")
