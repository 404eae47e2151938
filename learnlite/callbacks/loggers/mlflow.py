"""`MLflowLogger`: a fit's record in an MLflow run."""

import re
import time
from typing import Any

from .base import Destination, Logger
from .sender import Point

STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}


class MLflowLogger(Logger):
    """Logs the losses, rates, scores, logged values and settings to the MLflow run that is open.

    If none is, it starts one in `experiment` at `tracking_uri`, with `run_name` and the other keywords of
    `mlflow.start_run`. Later fits and a resume go on with that run. It needs the `mlflow` extra.
    """

    def __init__(
        self,
        experiment: str | None = None,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__("mlflow", experiment, run_name, tracking_uri)
        self.experiment, self.run_name, self.tracking_uri, self.options = experiment, run_name, tracking_uri, options

    def connect(self, earlier: str | None) -> Destination:
        import mlflow
        from mlflow.entities import Metric, Param

        callers = mlflow.active_run()
        run_id = (callers or self._start(earlier)).info.run_id
        client = mlflow.MlflowClient()

        def describe(settings: dict[str, Any]) -> None:
            present = client.get_run(run_id).data.params  # which MLflow lets nobody change
            named = {self.allowed_name(name): str(value)[:6000] for name, value in settings.items()}
            client.log_batch(run_id, params=[Param(*each) for each in named.items() if each[0] not in present])

        def write(points: list[Point]) -> None:
            now = int(time.time() * 1000)
            client.log_batch(run_id, [Metric(name, value, now, step) for step, name, value in points], synchronous=True)

        def close(status: str) -> None:
            if not callers:
                mlflow.end_run(STATUSES[status])

        return Destination(run_id, describe, write, close)

    def allowed_name(self, name: str) -> str:
        # A name must also be a plain relative path.
        parts = re.sub(r"[^\w./ -]", "_", name[:200]).split("/")
        return "/".join(re.sub(r"^$|^\.|[. ]$", "_", part) for part in parts)

    def _start(self, earlier: str | None) -> Any:
        import mlflow

        if self.tracking_uri:
            mlflow.set_tracking_uri(self.tracking_uri)
        if self.experiment:
            mlflow.set_experiment(self.experiment)
        try:
            if earlier and mlflow.get_run(earlier).info.lifecycle_stage == "deleted":
                earlier = None
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            earlier = None
        return mlflow.start_run(**{"run_id": earlier, "run_name": self.run_name, **self.options})
