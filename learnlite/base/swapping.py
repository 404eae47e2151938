"""Change an attribute or a stack for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute that exists, and put the old value back afterwards."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def pushed(stack: list[T], item: T) -> Iterator[None]:
    """Put an item on top of a stack, and take it off afterwards."""
    stack.append(item)
    try:
        yield
    finally:
        stack.pop()
