"""However the caller, the template or a rank fails, no wait outlasts `timeout`, and the progress comes back."""

import sys

from tests.support import finish, script, start

UNREAD = """
import os, sys, torch
from tests.support import learner
learn = learner(silent=False)
reading, writing = os.pipe()
os.dup2(writing, 1), os.close(reading)
for name, spoil in ("pipe", lambda: None), ("closed", sys.stdout.close), ("none", lambda: setattr(sys, "stdout", None)):
    spoil()
    for ranks in 2, None:
        learn.to_distributed(nprocs=ranks).fit(2, resume=True)
        print(name, len(learn.recorder.val_losses), file=sys.stderr)
"""


def test_a_closed_stdout_does_not_stop_a_fit():
    assert finish(start(sys.executable, script(UNREAD))) == "pipe 2\n" * 2 + "closed 2\n" * 2 + "none 2\n" * 2
