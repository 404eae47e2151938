"""`WandbLogger`: a fit's record in a run of Weights & Biases."""

from itertools import groupby
from typing import Any

from .base import Destination, Logger
from .sender import Point

X_AXIS = "batch"
"""W&B's own step must never fall, so it stays free for the user's `wandb.log`."""


class WandbLogger(Logger):
    """Logs the losses, rates, scores, logged values and settings to the Weights & Biases run that is open.

    If none is, it starts one with `project`, `name` and the other keywords of `wandb.init`.
    Later fits and a resume go on with that run. It needs the `wandb` extra.
    """

    def __init__(self, project: str | None = None, name: str | None = None, **options: Any) -> None:
        super().__init__("wandb", project, name)
        self.options = {"project": project, "name": name, **options}

    def connect(self, earlier: str | None) -> Destination:
        import wandb

        callers = wandb.run
        going_on = {"id": earlier, "resume": "allow"} if earlier else {}
        run = callers or wandb.init(**{"dir": self.learn.path, **going_on, **self.options})
        defined: set[str] = set()

        def write(points: list[Point]) -> None:
            for name in {each.name for each in points} - defined:
                run.define_metric(name, step_metric=X_AXIS)
                defined.add(name)
            for step, row in groupby(points, lambda each: each.step):
                run.log({X_AXIS: step, **{each.name: each.value for each in row}})

        def close(status: str) -> None:
            if not callers:
                run.finish(exit_code=int(status != "finished"))

        return Destination(run.id, run.config.setdefaults, write, close)

    def allowed_name(self, name: str) -> str:
        name = name.replace("*", "_")  # which would be a pattern
        return f"logged/{name}" if name in ("", X_AXIS) or name.startswith("_") else name
