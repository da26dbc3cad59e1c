"""examples/train_hf.py, on a model that is made here. `benchmarks.real_model` trains distilgpt2."""

import re

import pytest

from tests.harness import NO_TIMEOUT, ROOT
from tests.plain_run import OFTEN

SCRIPT = ROOT / "examples" / "train_hf.py"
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
        "--set=recovery.preload=[transformers.models.llama.modeling_llama]",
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
    assert re.search(r"resumed step ([1-9]\d*) data position \1\n", log)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", log)]
    assert losses[-1] < losses[0] - 0.5


def test_ranks_share_each_epoch_between_them(monkeypatch):
    import torch

    monkeypatch.syspath_prepend(SCRIPT.parent)
    from train_hf import Epochs

    examples = torch.arange(12).repeat_interleave(2).view(12, 2)
    seats = [Epochs(examples, batch_size=2, seat=seat, seats=3) for seat in range(3)]

    def epoch(*positions):
        return [int(row) for at in positions for seat in seats for row in seat.at(at)[0]]

    assert sorted(epoch(0, 1)) == sorted(epoch(2, 3)) == list(range(12))
    assert epoch(0, 1) == epoch(0, 1) != epoch(2, 3)
