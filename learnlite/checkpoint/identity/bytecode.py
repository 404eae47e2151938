"""What a function's bytecode shows. It needs no source, so a cell, a script and a rank all read the same."""

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

from ...loop.state import FLAGS, VALUES

PRINTING = {"print", "logging", "logger", "warnings"}
GROWING = {"append", "appendleft", "extend", "add", "update", "setdefault", "insert", "pop", "clear"}
STEERING = {"step", "zero_grad", "backward", "freeze", "freeze_to", "unfreeze", "load_state_dict"}
TRAINED = {"learn", "model", "bare_model", "opt", "opts", "optimizer", "param_groups", "loss_func", "dataset", "grad"}
WEIGHTS = {"parameters", "named_parameters", "param_groups", "state_dict", "grad", "weight"}
MAKING = ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_", "LIST_", "DICT_", "FORMAT_", "END_FOR")
VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
OPERATORS = ("BINARY_OP", "COMPARE_OP", "IS_OP", "CONTAINS_OP")

Instructions = list[dis.Instruction]


@dataclass
class Reading:
    """Calls that only print are left out of all of this."""

    tokens: list[str] = field(default_factory=list)  # what it computes, whatever its layout and local names
    names: set[str] = field(default_factory=set)  # the attributes and strings that it mentions
    variables: set[str] = field(default_factory=set)  # those that it takes from outside
    arguments: set[str] = field(default_factory=set)  # those that it uses, and its local variables
    written: set[str] = field(default_factory=set)  # the attributes and outer variables that it changes
    sources: set[tuple[str, str]] = field(default_factory=set)  # an attribute, and a name in what it is set to
    methods: set[str] = field(default_factory=set)  # those that it calls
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
        self.acts |= other.acts


@lru_cache(4096)
def read(code: CodeType) -> Reading:
    """The reading of a function and of those that it defines."""
    ops = _without_printing([op for op in dis.get_instructions(code) if op.opname not in ("EXTENDED_ARG", "PRECALL")])
    reading = Reading(tokens=[token for op in ops if (token := _token(op, code))])
    for op in ops:
        if op.opname in VARIABLES:
            reading.variables.add(op.argval)
        elif _is_variable(op):
            reading.arguments.update(op.argval if isinstance(op.argval, tuple) else [op.argval])
        elif _is_attribute(op) or (op.opname == "LOAD_CONST" and isinstance(op.argval, str)):
            reading.names.add(op.argval)
        if op.opname == "LOAD_METHOD" or (_is_attribute(op) and "NULL|self" in op.argrepr):
            reading.methods.add(op.argval)
    for place, op in enumerate(ops):
        if op.opname == "STORE_ATTR":
            root, *_ = _target(ops, place, code) or [""]
            if root == "self" or root not in code.co_varnames:  # and not a copy that it makes, say
                reading.written.add(op.argval)
                reading.sources.update((op.argval, name) for name in _sources(ops, op))
        elif op.opname == "STORE_GLOBAL" or (op.opname == "STORE_DEREF" and op.argval in code.co_freevars):
            reading.written.add(op.argval)
        elif op.opname == "STORE_SUBSCR" or (_is_attribute(op) and (op.argval in GROWING or _is_in_place(op.argval))):
            reading.written.update(_target(ops, place, code)[-1:])
    reading.acts = _returns_changes(ops, code) or _changes_objects(ops, reading, code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            reading.add(read(inner))
    return reading


def _token(op: dis.Instruction, code: CodeType) -> str:
    if "_FAST" in op.opname:
        names = op.argval if isinstance(op.argval, tuple) else [op.argval]
        return " ".join(f"#{code.co_varnames.index(name)}" for name in names if name in code.co_varnames)
    if op.opname in VARIABLES or _is_attribute(op) or op.opname == "STORE_ATTR":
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
    """Whether it writes to anything but its own attributes, outer containers, and what it has just made."""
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
        name = op.argval if _is_attribute(op) or op.opname in VARIABLES else ""
        if op.opname == "STORE_ATTR" and op.argval != "silent":
            root, *rest = _target(ops, place, code) or [""]
            own = root in ("cls", "type", *made) or root[:1].isupper()
            changes = not own or bool(set(rest) - {"__class__"})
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
            changes = owner.argval != _own_name(code) or _is_attribute(after)
        else:
            changes = name.startswith("register_") and name.endswith("hook")
        if changes:
            return True
    return False


def _target(ops: Instructions, place: int, code: CodeType) -> list[str]:
    """The names that lead to what an instruction works on: `a` and `b` for `a.b.c = 1`, and for `a.b[c] = 1`."""
    inside = [index for index in range(place) if _within(ops[index], ops[place])]
    names: list[str] = []
    if inside and not _is_variable(ops[inside[0]]):
        inside.insert(0, inside[0] - 1)
    for op in (ops[index] for index in inside or [place - 1]):
        if op.opname == "COPY":  # `+=` reads its target first
            break
        if not names and _is_variable(op):
            names.append(op.argval[-1] if isinstance(op.argval, tuple) else op.argval)  # two loads may be fused
        elif names and _is_attribute(op):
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
        parts = [op for op in line if op.opname not in joining and not any(_within(op, each) for each in stores)]
        values = [op for i, op in enumerate(parts) if not any(_within(op, later) for later in parts[i + 1 :])]
        if len(values) != len(stores):
            return []
        place = sorted(stores, key=lambda op: op.positions or ()).index(store)
        line = [op for op in parts if _within(op, values[place])]
    return [op.argval for op in line if op.opname in VARIABLES or _is_attribute(op)]


def _without_printing(ops: Instructions) -> Instructions:
    calls = [call for call, op in zip(ops, ops[1:]) if call.opname.startswith("CALL") and op.opname == "POP_TOP"]
    for call in calls:
        first = next((op for op in ops if _within(op, call) and _is_variable(op)), None)
        if first and first.argval in PRINTING:
            ops = [op for op in ops if not _within(op, call)]
    return ops


def _within(op: dis.Instruction, outer: dis.Instruction) -> bool:
    """Whether the text of one instruction lies inside that of another."""
    a, b = op.positions, outer.positions
    if a is None or b is None or None in a or None in b:
        return False
    return (b.lineno, b.col_offset) <= (a.lineno, a.col_offset) and (a.end_lineno, a.end_col_offset) <= (
        b.end_lineno,
        b.end_col_offset,
    )


def _constant(op: dis.Instruction, code: CodeType) -> object:
    return code.co_consts[op.arg] if op.opname == "KW_NAMES" and op.arg is not None else op.argval


def _is_nothing(op: dis.Instruction) -> bool:
    return (op.opname, op.argrepr) == ("LOAD_CONST", "None") or (op.opname, op.arg) == ("BUILD_MAP", 0)


def _is_variable(op: dis.Instruction) -> bool:
    return op.opname in VARIABLES or "LOAD_FAST" in op.opname


def _is_attribute(op: dis.Instruction) -> bool:
    return op.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


def _is_in_place(name: str) -> bool:
    """Torch ends the names of such functions with an underscore."""
    return name.endswith("_") and not name.startswith("_")
