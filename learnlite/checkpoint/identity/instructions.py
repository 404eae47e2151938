"""A function's instructions, without those that cannot change what it computes."""

import dis
from types import CodeType

PRINTING = {"print", "logging", "logger", "warnings"}
ENDING = {"exit", "_exit", "abort", "kill", "killpg", "raise_signal"}
FLOW = {"StopIteration", "IndexError"}
"""To raise these is a way to end the data, and no failure."""
VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")

Instructions = list[dis.Instruction]


def instructions_of(code: CodeType) -> Instructions:
    """Without the calls that print or wait, and the `if`s that only do that or end the fit."""
    ops = _without_asides([op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"])
    catches = any(op.opname == "CHECK_EXC_MATCH" for op in ops)
    for jump in [op for op in reversed(ops) if op.opname.startswith("POP_JUMP") and op.argval > op.offset]:
        body = [op for op in ops if jump.offset < op.offset < jump.argval]
        if jump in ops and (_does_nothing(body) or (_ends_the_fit(body) and not catches)):
            begin = _start_of_test(ops, ops.index(jump))
            if not any(op.opname.startswith("STORE") for op in ops[begin : ops.index(jump)]):  # as `:=` does
                ops = ops[:begin] + [op for op in ops if op.offset >= jump.argval]
    return [op for op in ops if op.opname != "PRECALL"]


def within(op: dis.Instruction, outer: dis.Instruction) -> bool:
    """Whether the text of one instruction lies inside that of another."""
    a, b = op.positions, outer.positions
    if a is None or b is None or None in a or None in b:
        return False
    return (b.lineno, b.col_offset) <= (a.lineno, a.col_offset) and (a.end_lineno, a.end_col_offset) <= (
        b.end_lineno,
        b.end_col_offset,
    )


def is_variable(op: dis.Instruction) -> bool:
    """Whether it loads a local or an outer variable."""
    return op.opname in VARIABLES or "LOAD_FAST" in op.opname


def is_attribute(op: dis.Instruction) -> bool:
    """Whether it loads an attribute or a method."""
    return op.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


def dropped_calls(ops: Instructions) -> Instructions:
    """The calls whose result is not used."""
    return [call for call, op in zip(ops, ops[1:]) if call.opname.startswith("CALL") and op.opname == "POP_TOP"]


def _without_asides(ops: Instructions) -> Instructions:
    for call in dropped_calls(ops):
        first = next((op for op in ops if within(op, call) and is_variable(op)), None)
        if first and (first.argval in PRINTING or any(op.argval == "sleep" and within(op, call) for op in ops)):
            ops = [op for op in ops if not within(op, call)]
    return ops


def _does_nothing(body: Instructions) -> bool:
    return all(op.opname in ("POP_TOP", "NOP", "NOT_TAKEN") for op in body)


def _ends_the_fit(body: Instructions) -> bool:
    """Whether a branch has no way out but an error, an exit or a signal."""
    if any(op.opname.startswith("POP_JUMP") or (is_variable(op) and op.argval in FLOW) for op in body):
        return False
    for last, op in zip([body[0], *body], body):
        if op.opname.startswith(("RETURN", "YIELD", "JUMP")):
            return False
        of_system = op.opname in VARIABLES or (is_attribute(op) and last.argval in ("os", "sys", "signal"))
        if op.opname == "RAISE_VARARGS" or (of_system and op.argval in ENDING):
            return True
    return False


def _start_of_test(ops: Instructions, jump: int) -> int:
    """Where the condition begins that ends at a jump, with those that `and` or `or` join to it."""
    place, depth = jump, dis.stack_effect(ops[jump].opcode, ops[jump].arg)
    while depth < 0 and place:
        place -= 1
        depth += dis.stack_effect(ops[place].opcode, ops[place].arg)
    before = place - 1 - (ops[place - 1].opname == "NOT_TAKEN")
    if before > 0 and ops[before].opname.startswith("POP_JUMP"):
        lines = {op.positions and op.positions.lineno for op in (ops[before], ops[jump])}
        if ops[before].argval == ops[jump].argval or len(lines) == 1:
            return _start_of_test(ops, before)
    return place
