"""Our Hugging Face example and Trainer, on a model that is made here."""

import json
import re
import sys

import pytest

from ftjobs.model import events as ev
from tests.harness import NO_TIMEOUT, ROOT, SCRIPTS, Orders
from tests.loop_run import DIE, by_step, records
from tests.plain_run import OFTEN, go_on

SCRIPT = ROOT / "examples" / "train_hf.py"
LLAMA = "transformers.models.llama.modeling_llama"
WORDS = ["one", "group", "heals", "from", "another", "while", "the", "rest", "wait"]


@pytest.fixture
def model(tmp_path):
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "m")
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "m")
    return tmp_path / "m"


def test_it_learns_through_a_kill_and_goes_on_from_its_checkpoint(local, model):
    text = local.directory / "text.txt"
    # As Windows saves it. The tokenizer would refuse the byte-order mark as an unknown word.
    text.write_text(f"{' '.join(WORDS)}\n" * 50, encoding="utf-8-sig", newline="\r\n")
    args = [f"--model={model}", f"--text={text}", "--context=8", "--lr=0.01", "--log-every=1"]
    run = local.start(
        *(SCRIPT, "--verify", OFTEN),
        f"--set=recovery.preload=[{LLAMA}]",
        *("--", *args, NO_TIMEOUT),
    )
    run.wait_training(steps=12)
    run.punish("kill_one", "--group=1", "--fault=sigkill")
    run.wait_rejoined(group=1, attempt=1)
    run.punish("kill_all", "--fault=sigkill")
    run.wait_rejoined(group=1, attempt=2)
    run.stop()

    # The schedule and the data position are registered state, so the verdict covers them.
    assert run.report()["verdict"]["result"] == "pass"
    log = "\n".join(run.lines(group=0))
    assert run.events(ev.RollbackEnded)[0].step > 0
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", log)]
    assert losses[-1] < losses[0] - 0.5


def test_the_trainer_ends_as_one_process_does_through_kills_and_a_continue(local, model):
    orders, script = Orders(local), SCRIPTS / "with_trainer.py"
    orders.give("0-saving-8", DIE)
    orders.give("1-14", DIE)
    preload = f"--set=recovery.preload=[transformers.trainer,{LLAMA}]"
    args = [f"--model={model}", "--out=out", orders.flag]
    flags = ["--verify", preload, "--min-replicas=2", "--set=recovery.pause_at_step=20"]
    first = local.start(script, *flags, "--", *args)
    first.wait(lambda: first.status().step == 20, "the pause")
    first.stop()
    assert first.restarts() == [1, 1] and first.report()["verdict"]["result"] == "pass"
    # One group keeps the batch of two, and so the schedule.
    flags = ["--replica-count=1", "--min-replicas=1", "--set=recovery.pause_at_step=null"]
    second = go_on(local, first, *flags)
    assert second.exit_code() == 0

    command = [sys.executable, script, f"--model={model}", "--out=alone", "--accumulate=4"]
    alone = local.execute(*command).stdout.splitlines()
    fields = "loss", "learning_rate", "grad_norm", "epoch"
    lines = first.lines() + second.lines()
    assert by_step(lines, *fields) == by_step(alone, *fields) and max(by_step(alone)) == 30
    assert sorted(each["step"] for each in records(lines) if each["leader"]) == [*range(2, 31, 2)]
    ours, theirs = (local.directory / name for name in ("out", "alone"))
    assert sorted(each.name for each in ours.iterdir()) == sorted(e.name for e in theirs.iterdir())
    for name in ("model.safetensors", "checkpoint-8/model.safetensors"):
        assert (ours / name).read_bytes() == (theirs / name).read_bytes()
    histories = [json.loads((e / "trainer_state.json").read_text()) for e in (ours, theirs)]
    assert len({len(each["log_history"]) for each in histories}) == 1


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("script", ["example", "trainer"])
def test_it_passes_the_check_with_the_same_bits(local, model, script):
    (text := local.directory / "text.txt").write_text(f"{' '.join(WORDS)}\n" * 50)
    args = {
        "example": [SCRIPT, "--", f"--text={text}", "--context=8", "--steps=100", "--exact"],
        "trainer": [SCRIPTS / "with_trainer.py", "--", "--out=out", "--epochs=15"],
    }[script]
    flags = [*local.run_flags(), f"--set=recovery.preload=[transformers.trainer,{LLAMA}]"]
    result = local.cli("check", *flags, *args, f"--model={model}", timeout=850)
    assert "16 passed" in result.stdout and "the same bits" in result.stdout
