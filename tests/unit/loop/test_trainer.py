"""Our Trainer in one process, against transformers' own."""

import pytest
import torch
import transformers

from ftjobs.loop.huggingface import Trainer


def example(number):
    tokens = (torch.arange(8) * (1 + number % 3) + number) % 9
    return {"input_ids": tokens, "labels": tokens.where(torch.arange(8) > number % 5, -100)}


def make(kind, folder, callbacks=(), dataset=None, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    usual = {"num_train_epochs": 2.5, "per_device_train_batch_size": 2, "use_cpu": True}
    usual |= {"gradient_accumulation_steps": 3, "learning_rate": 0.01, "warmup_steps": 2}
    usual |= {"logging_steps": 2, "train_sampling_strategy": "sequential", "max_grad_norm": 0.5}
    usual |= {"eval_strategy": "epoch", "save_strategy": "epoch", "disable_tqdm": True}
    return kind(
        transformers.LlamaForCausalLM(config),
        transformers.TrainingArguments(str(folder), **usual | settings),
        train_dataset=dataset or [example(number) for number in range(21)],
        eval_dataset=[example(number) for number in range(100, 104)],
        callbacks=list(callbacks),
    )


def history(trainer):
    names = ("step", "epoch", "loss", "eval_loss", "grad_norm", "learning_rate", "train_loss")
    return [{n: each[n] for n in names if n in each} for each in trainer.state.log_history]


def assert_alike(ours, theirs, tolerance):
    weights = ours.model.state_dict(), theirs.model.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)
    assert [list(each) for each in history(ours)] == [list(each) for each in history(theirs)]


class StopAt5(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 5


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"save_total_limit": 2}, 1e-4),
        (
            {"callbacks": [StopAt5()], "load_best_model_at_end": True, "greater_is_better": True},
            1e-4,
        ),
        (
            {"bf16": True, "eval_on_start": True, "optim": "sgd", "dataloader_drop_last": False},
            1e-3,
        ),
    ],
)
def test_it_trains_logs_and_saves_as_the_stock_one_does(tmp_path, settings, tolerance):
    theirs = make(transformers.Trainer, tmp_path / "theirs", **settings)
    theirs.train()
    (ours := make(Trainer, tmp_path / "ours", **settings)).train()
    assert_alike(ours, theirs, tolerance)
    for own, stock in zip(history(ours), history(theirs), strict=True):
        # Its epochs count steps, and the stock one's count micro-batches.
        assert own.pop("epoch", 0) == pytest.approx(stock.pop("epoch", 0), abs=0.1)
        assert own == pytest.approx(stock, rel=20 * tolerance)
    names = [sorted(each.name for each in (tmp_path / n).iterdir()) for n in ("ours", "theirs")]
    assert names[0] == names[1]


@pytest.mark.parametrize(
    ("writer", "reader"), [(Trainer, transformers.Trainer), (transformers.Trainer, Trainer)]
)
def test_each_goes_on_from_the_others_checkpoint(tmp_path, writer, reader):
    (whole := make(writer, tmp_path, save_strategy="steps", save_steps=6)).train()
    resumed = make(reader, tmp_path, save_strategy="steps", save_steps=6)
    resumed.train(str(tmp_path / "checkpoint-6"))
    assert_alike(resumed, whole, 1e-4)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield example(0)


class WithASampler(Trainer):
    def _get_train_sampler(self, dataset=None):
        return range(3)


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        (Trainer, {"auto_find_batch_size": True}, "auto_find_batch_size"),
        (Trainer, {"train_sampling_strategy": "group_by_length"}, "group_by_length"),
        (Trainer, {"dataset": Stream(), "max_steps": 3}, "__len__ and __getitem__"),
        (WithASampler, {}, "your own _get_train_sampler"),
    ],
)
def test_what_it_would_ignore_is_refused(tmp_path, kind, settings, named):
    with pytest.raises((TypeError, ValueError), match=named):
        make(kind, tmp_path, **settings).train()
