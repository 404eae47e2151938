"""One epoch of AdamW in float32, as each contender's documentation has it.

The peers run with their progress bars, loggers and checkpoints off; learnlite with its defaults.
"""

import io
import logging
import warnings
from contextlib import redirect_stdout
from functools import partial
from tempfile import TemporaryDirectory

import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW
from torch.utils.data import DataLoader, DistributedSampler

from learnlite import DataBunch, DistributedRecorder, Learner


def loader(work, data, sharded=False):
    sampler = DistributedSampler(data) if sharded and dist.is_initialized() else None
    return DataLoader(data, work.bs, sampler is None, sampler, collate_fn=work.collate, drop_last=True)


def loop(model, batches, opt, device):
    for x, y in batches:
        F.cross_entropy(model(x.to(device)), y.to(device)).backward()
        opt.step()
        opt.zero_grad()


def plain_loop(work, model, data, device, tuned=False):
    model.to(device)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=tuned) if dist.is_initialized() else model
    loop(wrapped, loader(work, data, True), AdamW(model.parameters(), fused=tuned or None), device)


def tuned_loop(work, model, data, device):
    plain_loop(work, model, data, device, tuned=True)


def floor(work, model, data, device):
    """The same kernels on batches loaded beforehand, with no communication."""
    batches = [[part.to(device) for part in batch] for batch in loader(work, data, True)]
    if dist.is_initialized():
        dist.barrier()
    loop(model.to(device), batches, AdamW(model.parameters(), fused=True), device)


def learnlite(work, model, data, device, compiled=False, callbacks=(), **options):
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        bunch = DataBunch(loader(work, data))
        learn = Learner(bunch, model, loss_func=F.cross_entropy, path=folder, device=device)
        if compiled:
            learn.compile(mode="reduce-overhead")
        if dist.is_initialized():
            learn.to_distributed(**options)
        else:
            learn.callbacks.append(DistributedRecorder(learn))
        learn.fit(1, callbacks=callbacks)


def learnlite_gloo(*arguments, **options):
    learnlite(*arguments, shared_memory=False, **options)


def learnlite_compiled(*arguments):
    learnlite(*arguments, compiled=True)


def lightning(work, model, data, device):
    import lightning as L

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return AdamW(self.parameters())

    ranks = {"strategy": "ddp", "devices": dist.get_world_size()} if dist.is_initialized() else {"devices": 1}
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    with warnings.catch_warnings(action="ignore"):
        L.Trainer(accelerator=device.type, max_epochs=1, **ranks, **quiet).fit(Module(), loader(work, data))


def accelerate(work, model, data, device):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device.type == "cpu")
    model, opt, batches = accelerator.prepare(model, AdamW(model.parameters()), loader(work, data))
    for x, y in batches:
        accelerator.backward(F.cross_entropy(model(x), y))
        opt.step()
        opt.zero_grad()


def ignite(work, model, data, device):
    import ignite.distributed as idist
    from ignite.engine import create_supervised_trainer

    logging.disable(logging.INFO)
    model = idist.auto_model(model)
    batches = idist.auto_dataloader(
        data, batch_size=work.bs * idist.get_world_size(), shuffle=True, drop_last=True, collate_fn=work.collate
    )
    create_supervised_trainer(model, idist.auto_optim(AdamW(model.parameters())), F.cross_entropy, device).run(batches)


def fastai(work, model, data, device):
    from fastai.basics import DataLoaders, Learner as FastaiLearner, OptimWrapper

    batches = loader(work, data)
    learn = FastaiLearner(DataLoaders(batches, []), model.to(device), F.cross_entropy, partial(OptimWrapper, opt=AdamW))
    with learn.no_logging(), warnings.catch_warnings(action="ignore"):
        learn.fit(1)


PEERS = lightning, accelerate, ignite, fastai
