"""Fine-tunes a Hugging Face causal language model on a text file, with `ftjobs.loop`."""

import argparse
import time
from pathlib import Path

import torch
import transformers
from byte_lm import python_documentation
from flags import common_flags, positive_int
from output import log_step, log_weights
from torch import Tensor, nn

from ftjobs.loop import Loop, init


def parse_flags() -> argparse.Namespace:
    parser = common_flags(__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--text", type=Path, help="a UTF-8 file; unset: Python's own documentation")
    add("--context", type=positive_int, default=64, help="tokens per example")
    add("--batch-size", type=positive_int, default=8, help="examples per step, over all groups")
    add("--micro-batch-size", type=positive_int, default=2, help="examples per forward pass")
    add("--exact", action="store_true", help="the same bits, whatever fails")
    add("--lr", type=float, default=1e-4, help="the learning rate at its peak")
    add("--warmup-steps", type=positive_int, default=10, help="after these it falls as 1/sqrt")
    add("--max-grad-norm", type=float, default=1.0, help="gradients are clipped to this")
    parser.set_defaults(step_secs=0)
    return parser.parse_args()


def read_examples(flags: argparse.Namespace) -> Tensor:
    """Rows of `context` + 1 tokens. The whole text is tokenised in memory at every start."""
    try:
        text = flags.text.read_text("utf-8-sig") if flags.text else python_documentation()
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"--text: cannot read {flags.text} as UTF-8: {error}") from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) <= flags.context:
        raise SystemExit(f"--text has {len(tokens)} tokens, too few for --context {flags.context}")
    return tokens.unfold(0, flags.context + 1, flags.context)


def main() -> None:
    flags = parse_flags()
    examples = read_examples(flags)
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    model.to(init()).train()
    adamw = torch.optim.AdamW(model.parameters(), lr=flags.lr, fused=True)
    warmup = flags.warmup_steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        adamw, lambda done: min((done + 1) / warmup, (warmup / (done + 1)) ** 0.5)
    )

    loop = Loop(
        model, adamw, scheduler=schedule, exact=flags.exact, timeout_secs=flags.timeout_secs
    )
    sizes = {"batch_size": flags.batch_size, "micro_batch_size": flags.micro_batch_size}
    for step in loop.steps(examples, **sizes, max_steps=flags.steps):
        time.sleep(flags.step_secs)
        for tokens in step:
            logits = model(tokens[:, :-1], use_cache=False).logits
            step.backward(
                nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            )
        nn.utils.clip_grad_norm_(model.parameters(), flags.max_grad_norm)
        adamw.step()
        schedule.step()
        log_step(step.number, step.loss, flags.log_every)
    log_weights(flags.steps, model.parameters())


if __name__ == "__main__":
    main()
