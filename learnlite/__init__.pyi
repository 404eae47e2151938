from .base.caller import in_caller as in_caller
from .base.world import World as World
from .callbacks.averaging import EMA as EMA
from .callbacks.gradients import Accumulate as Accumulate, ClipGrad as ClipGrad
from .callbacks.loggers.mlflow import MLflowLogger as MLflowLogger
from .callbacks.loggers.tensorboard import TensorBoard as TensorBoard
from .callbacks.loggers.wandb import WandbLogger as WandbLogger
from .callbacks.mixup import MixUp as MixUp
from .callbacks.progress import ShowGraph as ShowGraph
from .callbacks.recorder import Recorder as Recorder
from .callbacks.schedules import Schedule as Schedule
from .callbacks.trackers import EarlyStopping as EarlyStopping, StopOnNaN as StopOnNaN
from .checkpoint.best import SaveBest as SaveBest
from .checkpoint.callback import Checkpoint as Checkpoint
from .data.bunch import DataBunch as DataBunch, own_share as own_share
from .distributed.comm.transport import RankFailure as RankFailure
from .distributed.launch.group import (
    broadcast as broadcast,
    num_distrib as num_distrib,
    rank0_first as rank0_first,
    rank_distrib as rank_distrib,
    setup_distrib as setup_distrib,
    teardown_distrib as teardown_distrib,
)
from .distributed.parallel import ParallelTrainer as ParallelTrainer
from .distributed.recorder import DistributedRecorder as DistributedRecorder
from .distributed.trainer import DistributedTrainer as DistributedTrainer
from .history.files import HistoryError as HistoryError
from .history.history import History as History
from .history.plots import plot_metrics as plot_metrics, plot_ranks as plot_ranks
from .history.read import read_history as read_history, read_metrics as read_metrics
from .learner import Learner as Learner
from .loop.callback import Callback as Callback, Changes as Changes, LearnerCallback as LearnerCallback
from .loop.logged import log as log
from .loop.steps import Alternating as Alternating, ClosureStep as ClosureStep, Step as Step, Turn as Turn
from .scores.losses import Mean as Mean, Sum as Sum
from .scores.merging.gathering import gather_batch as gather_batch
from .scores.metrics import (
    WholeSet as WholeSet,
    accuracy as accuracy,
    error_rate as error_rate,
    mae as mae,
    perplexity as perplexity,
    rmse as rmse,
    top_k_accuracy as top_k_accuracy,
)
from .workers.launch import launch as launch

__version__: str
