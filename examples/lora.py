"""Teach DistilGPT-2 the style of Python's manual through LoRA adapters. It needs `transformers` and `peft`.

Run it with python or torchrun, or paste it into a notebook. If it is stopped, run it again to go on.
"""

from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from learnlite import Checkpoint, ClipGrad, DataBunch, Learner, SaveBest, rank_distrib

BASE, STEPS, LENGTH, BATCH_SIZE = "distilbert/distilgpt2", 60, 64, 4

tokens = AutoTokenizer.from_pretrained(BASE)("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids
rows = list(tokens[0].unfold(0, LENGTH, LENGTH))
data = DataBunch.create(rows[:-16], rows[-16:], bs=BATCH_SIZE)

torch.manual_seed(0)
adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), adapters)


def compute_loss(model, ids):
    """Every entry but the loss is logged, in training and in validation."""
    output = model(input_ids=ids, labels=ids, use_cache=False)
    hits = output.logits[:, :-1].argmax(-1) == ids[:, 1:]
    return {"loss": output.loss, "accuracy": hits.float().mean()}


learn = Learner(data, model, compute_loss=compute_loss, wd=0.01, path="lora", hparams={"rank": adapters.r})
learn.to_distributed(nprocs=torch.cuda.device_count() or 2)
callbacks = [ClipGrad(1.0), Checkpoint(frozen=False), SaveBest(frozen=False, load_at_end=True)]
learn.fit_one_cycle(max_lr=2e-3, steps=STEPS, validate_every=STEPS // 3, callbacks=callbacks, resume=True)

if rank_distrib() == 0:
    model.save_pretrained("lora/adapter")
    steps, accuracy = learn.recorder.history.logged["valid_accuracy"]
    print(f"It predicts {accuracy[-1]:.1%} of the next tokens. For the curves, run: learnlite plot lora/tmp")
