"""A real language model, mixed precision, and what a sharded fit asks of a GPU."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from learnlite import EMA, Accumulate, Callback, Checkpoint, ClipGrad, Mean, launch, rank_distrib
from tests.gpus import StepSyncs
from tests.sharded.cases import Tower, tower
from tests.support import SGD, On, close, items, learner, plain_loop, weights


def test_a_pretrained_language_model_trains_as_in_a_plain_loop():
    def pretrained():
        dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=2, **dropouts).train()

    def compute_loss(model, batch):
        return Mean(model(batch[0], labels=batch[0]).loss, batch[0][:, 1:].numel())

    text = "A model that is larger than one device is cut into parts, and each rank holds one of them in its memory."
    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, return_tensors="pt").input_ids
    tokens, model, reference = tokens[0, :21].view(3, 7), pretrained(), pretrained()
    model.gradient_checkpointing_enable()
    learn = learner(TensorDataset(tokens), None, 2, model, opt_func=torch.optim.SGD, compute_loss=compute_loss)
    learn.to_distributed(nprocs=2, shard=True).fit(2, 1e-3)
    loss_func = lambda output, x: reference.loss_function(output.logits, x, reference.config.vocab_size)
    _, losses = plain_loop([(tokens, tokens)], reference, 2, 1e-3, torch.optim.SGD, loss_func)
    close(learn.recorder.losses, losses, 1e-4)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-5)
    assert losses[1] < losses[0] - 0.1 and model.lm_head.weight is model.transformer.wte.weight


def in_float32(bs, model=None, n=14, **options):
    x, y = items(n).tensors
    return learner(TensorDataset(x.float(), y), None, bs, (model or Tower()).float(), opt_func=SGD, **options)


@pytest.mark.any_device
def test_mixed_precision_gives_what_it_does_unsharded():
    """Rounding to 16 bits depends on how the batch is split, so the same ranks are compared."""

    def overflow(_, state):
        return {"last_loss": state.last_loss * 1e30} if state.iteration == 1 else None

    def job():
        for precision, callbacks in ("to_bf16", []), ("to_fp16", [On(1, backward_begin=overflow), ClipGrad(1.0)]):
            plain, sharded = (getattr(in_float32(2, callbacks=callbacks), precision)() for _ in range(2))
            plain.to_distributed().fit(2, 0.02)
            sharded.to_distributed(shard=True).fit(2, 0.02)
            close(sharded.model, plain.model, 1e-5)
            assert (weights(sharded.model) - weights(Tower())).abs().max() > 0.01

    launch(job, 2)


@pytest.mark.any_device
def test_steps_the_finder_and_shared_batch_statistics_equal_one_process():
    def trained(bs, prepare):
        model = Tower(finish=lambda m, x, h: m.head(m.norm(h)), norm=lambda: nn.BatchNorm1d(5))
        learn = prepare(tower(bs, model, 16, opt_func=SGD, callbacks=[EMA(0.5)]))
        learn.lr_find(1e-3, 1e-1, 3)
        learn.fit_one_cycle(steps=5, max_lr=0.05, validate_every=2)
        return learn.model, learn.model.norm.running_var, learn.recorder.val_losses

    sharded = trained(2, lambda learn: learn.to_distributed(nprocs=2, shard=True, sync_bn=True))
    for actual, expected in zip(sharded, trained(4, lambda learn: learn)):
        close(actual, expected)


class Peak(Callback):
    _order = -100
    changes_training = False

    @contextmanager
    def around(self, fitting):
        torch.cuda.reset_peak_memory_stats()
        yield
        self.peak, self.left = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()


@pytest.mark.gpu
def test_on_four_gpus_a_rank_needs_under_40_percent_from_start_to_save_and_resume():
    def job():
        def deep():
            return nn.Sequential(nn.Linear(4, 128), *(nn.Linear(128, 128) for _ in range(20)), nn.Linear(128, 3))

        size, peaks = 16 * sum(p.numel() for p in deep().parameters()), []  # weights, gradients and two moments
        for epochs in 1, 2:
            torch.manual_seed(0)
            save = On(train_end=lambda learn, _: learn.save("whole"))
            save.changes_training = False
            learn = in_float32(1, deep(), 8, callbacks=[peak := Peak(), Checkpoint(), save])
            learn.opt_func = torch.optim.AdamW
            learn.to_distributed(shard=True).fit(epochs, resume=True)
            peaks.append((peak.peak / size, peak.left / size))
            assert all(p.is_cpu for p in learn.model.parameters())
        return peaks

    for peaks in launch(job, 4):
        assert all(0.25 < most < 0.4 and left < 0.01 for most, left in peaks), peaks


@pytest.mark.gpu
def test_a_sharded_step_makes_no_host_sync():
    learn = in_float32(2, n=32, callbacks=[ClipGrad(1.0), Accumulate(2), EMA(), syncs := StepSyncs(5)])
    learn.to_bf16().to_distributed([0, 1], shard=True).fit(1)
    assert syncs.places == [[], []]


@pytest.mark.gpu
def test_a_model_that_was_on_a_gpu_returns_to_it():
    def job():
        learn = tower(2, Tower().cuda()).to_distributed(shard=True)
        learn.fit(1)
        return {p.device.index for p in learn.model.parameters()} == {rank_distrib()}

    assert all(launch(job, 2))
