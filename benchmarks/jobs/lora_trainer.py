"""The job of examples/lora.py, with Hugging Face's Trainer."""

from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

BASE, STEPS, LENGTH, BATCH_SIZE = "distilbert/distilgpt2", 60, 64, 4

tokens = AutoTokenizer.from_pretrained(BASE)("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids
rows = [{"input_ids": ids, "labels": ids} for ids in tokens[0].unfold(0, LENGTH, LENGTH)]

torch.manual_seed(0)
adapters = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, use_cache=False), adapters)


class WithAccuracy(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
        accuracies.append((output.logits[:, :-1].argmax(-1) == inputs["labels"][:, 1:]).float().mean())
        return (loss, output) if return_outputs else loss


accuracies = []
arguments = TrainingArguments(
    "lora",
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    max_steps=STEPS,
    per_device_train_batch_size=BATCH_SIZE,
    per_device_eval_batch_size=BATCH_SIZE,
    learning_rate=2e-3,
    lr_scheduler_type="cosine",
    warmup_steps=int(0.3 * STEPS),
    weight_decay=0.01,
    max_grad_norm=1.0,
    eval_strategy="steps",
    eval_steps=STEPS // 3,
    save_steps=STEPS // 3,
    load_best_model_at_end=True,
    report_to="none",
)
trainer = WithAccuracy(model, arguments, train_dataset=rows[:-16], eval_dataset=rows[-16:])
trainer.train()
trainer.save_model("lora/adapter")
