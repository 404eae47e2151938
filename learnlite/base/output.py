"""Print without depending on a reader."""

import os
import sys
from contextlib import suppress


def say(text: str, end: str = "\n", stream: str = "stdout") -> None:
    """Print and flush. A closed stream, as after `| head` or a lost terminal, must not stop a fit."""
    file = getattr(sys, stream)
    if file is None:
        return
    try:
        print(text, end=end, file=file, flush=True)
    except UnicodeEncodeError:
        say(text.encode("ascii", "backslashreplace").decode(), end, stream)
    except BrokenPipeError:
        # Nobody will read it again, and later prints, or the flush at exit, would fail too.
        with suppress(OSError, ValueError, AttributeError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), file.fileno())
    except (OSError, ValueError):
        pass


def on_terminal() -> bool:
    """Whether stdout is open, and a terminal."""
    with suppress(AttributeError, OSError, ValueError):
        return sys.stdout.isatty()
    return False
