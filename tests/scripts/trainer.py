"""A plain torchft DDP script that misbehaves on request. It logs a digest for every step."""

import argparse
import hashlib
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torchft

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--step-secs", type=float, default=0.12)
parser.add_argument("--timeout-secs", type=float, default=60)
parser.add_argument("--checkpoint-every", type=int)
parser.add_argument("--bug", choices=["optimizer", "stale-lr", "no-average"])
parser.add_argument("--exit-on", help="a signal that makes it say so and exit 0")
parser.add_argument("--orders", type=Path, help="a directory of GROUP-RANK files; see obey()")
parser.add_argument("--crash-at", type=int, help="group 1's first attempt raises at this step")
parser.add_argument("--restart-delay", type=float, default=0)
parser.add_argument("--heal-delay", type=float, default=0)
parser.add_argument("--send-delay", type=float, default=0, help="to gather its state for a healer")
parser.add_argument("--state-mb", type=int, default=0, help="ballast that a heal must carry")
parser.add_argument("--no-state", action="store_true", help="register nothing to heal from")
parser.add_argument("--sync-quorum", action="store_true")
parser.add_argument("--abort", action="store_true", help="its process group after a failed commit")
args = parser.parse_args()

group, rank = int(os.environ["REPLICA_GROUP_ID"]), int(os.environ["RANK"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
checkpoint = Path(os.environ.get("FTJOBS_CHECKPOINT_DIR", "."), f"rank-{rank}.pt")


def deadlocked_here():
    threading.Event().wait()


def write_slowly(secs):
    deadline = time.monotonic() + secs
    with open(os.devnull, "wb", buffering=0) as sink:
        while time.monotonic() < deadline:
            sink.write(bytes(1 << 18))
            time.sleep(0.05)


def obey(suffix=""):
    """Runs the Python in this rank's order file, once."""
    order = args.orders and args.orders / f"{group}-{rank}{suffix}"
    if order and order.exists():
        code = order.read_text()
        order.unlink()
        exec(code, globals())


def on_signal(number, frame):
    # The signal may come between another print's text and its newline.
    print(f"\ngot {signal.Signals(number).name}", flush=True)
    os._exit(0)


print(f"pid {os.getpid()}")
if args.exit_on:
    signal.signal(signal.Signals[args.exit_on], on_signal)
if attempt:
    time.sleep(args.restart_delay)
obey("-start")

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
inner = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
schedule = {"decays": 0}
ballast = torch.ones(args.state_mb * 10**6, dtype=torch.uint8)


def state_dict():
    time.sleep(args.send_delay)
    state = {"model": model.state_dict(), "optimizer": inner.state_dict()}
    return state | {"ballast": ballast} if args.state_mb else state


def load_state_dict(state):
    if attempt:
        time.sleep(args.heal_delay)
    model.load_state_dict(state["model"])
    if not (args.bug == "optimizer" and attempt):
        inner.load_state_dict(state["optimizer"])


timeout = timedelta(seconds=args.timeout_secs)
process_group = torchft.ProcessGroupGloo(timeout=timeout)
manager = torchft.Manager(
    pg=process_group,
    load_state_dict=load_state_dict,
    state_dict=None if args.no_state else state_dict,
    use_async_quorum=not args.sync_quorum,
    min_replica_size=1,
    replica_id=f"trainer_{group}",
    timeout=timeout,
    quorum_timeout=timeout,
)
if args.checkpoint_every and checkpoint.exists():
    saved = torch.load(checkpoint)
    load_state_dict(saved["state"])
    manager.load_state_dict(saved["manager"])
    print(f"resumed {manager.current_step()}")
net = model if args.bug == "no-average" else torchft.DistributedDataParallel(manager, model)
data = torch.manual_seed(1000 * group + attempt)

print("joining")
while manager.current_step() < args.steps:
    obey()
    if (group, attempt) == (1, 0) and args.crash_at and manager.current_step() >= args.crash_at:
        raise ValueError("the planted crash")
    manager.start_quorum()
    model.zero_grad()
    time.sleep(args.step_secs)
    x = torch.randn(16, 8, generator=data)
    (net(x) - x.sum(1, keepdim=True)).pow(2).mean().backward()
    if not manager.should_commit():
        print(f"failed {manager.current_step() + 1} {time.time():.4f}")
        if args.abort:
            process_group.abort(errored=False)
        continue
    committed_at, step = time.time(), manager.current_step()
    # The planted bug decays by a counter that is not part of the healed state.
    schedule["decays"] = schedule["decays"] + 1 if args.bug == "stale-lr" and attempt else step
    inner.param_groups[0]["lr"] = 0.02 / (1 + schedule["decays"] / 50)
    inner.step()
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    print(f"commit {step} {hashlib.sha256(weights).hexdigest()[:12]} {committed_at:.4f}")
    if args.checkpoint_every and step % args.checkpoint_every == 0:
        draft = checkpoint.with_suffix(f".{group}")
        torch.save({"state": state_dict(), "manager": manager.state_dict()}, draft)
        draft.replace(checkpoint)

print(f"done {manager.current_step()}")
manager.shutdown()
