"""An ordinary script for Hugging Face's Trainer, with the import changed."""

import argparse
import json
import os
from pathlib import Path

import torch
import transformers

from ftjobs.loop.huggingface import Trainer

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--out")
parser.add_argument("--accumulate", type=int, default=2)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--orders", type=Path)
args = parser.parse_args()


def obey(name):
    if args.orders and (order := args.orders / f"{os.environ['REPLICA_GROUP_ID']}-{name}").exists():
        code = order.read_text()
        order.unlink()
        exec(code, globals())


class Witness(transformers.TrainerCallback):
    def on_step_begin(self, _, state, control, **kwargs):
        obey(state.global_step + 1)

    def on_log(self, _, state, control, logs, **kwargs):
        if "loss" in logs:
            line = {"step": state.global_step, "leader": state.is_world_process_zero, **logs}
            print("\n" + json.dumps(line), flush=True)


def save_and_obey(*arguments, **options):
    save(*arguments, **options)
    obey(f"saving-{trainer.state.global_step}")


def example(number):
    tokens = (torch.arange(8) * (1 + number % 3) + number) % 9
    return {"input_ids": tokens, "labels": tokens.where(torch.arange(8) > number % 5, -100)}


model = transformers.AutoModelForCausalLM.from_pretrained(args.model, attention_dropout=0.1)
save, model.save_pretrained = model.save_pretrained, save_and_obey
settings = transformers.TrainingArguments(
    args.out,
    num_train_epochs=args.epochs,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=args.accumulate,
    learning_rate=0.01,
    warmup_steps=0.1,
    logging_steps=2,
    eval_strategy="steps",
    eval_steps=4,
    save_steps=4,
    load_best_model_at_end=True,
)
trainer = Trainer(
    model,
    settings,
    train_dataset=[example(number) for number in range(75)],
    eval_dataset=[example(number) for number in range(100, 104)],
    callbacks=[Witness(), transformers.EarlyStoppingCallback(100)],
    exact=True,
)
trainer.train()
trainer.save_model()
trainer.save_state()
