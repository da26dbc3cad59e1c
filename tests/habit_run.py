"""Runs the script that has the habits of real ones."""

from tests.harness import SCRIPTS, Orders


def start(site, *habits, flags=(), steps=None):
    """Returns the run, with its `orders`. Those given before may be passed as `site.orders`."""
    orders = getattr(site, "orders", None) or Orders(site)
    lean = [] if {"fsdp", "tensor-parallel"} & {*habits} else site.lean_flags()
    own = [orders.flag, f"--out={site.directory / 'final.pt'}", *[f"--steps={steps}"] * bool(steps)]
    run = site.start(SCRIPTS / "habits.py", *lean, *flags, "--", *habits, *own)
    run.orders = orders
    return run


def tell(run, groups, code):
    for group in groups:
        run.orders.give(f"{group}-0", code)
    for group in groups:
        run.orders.wait_taken(f"{group}-0")


def finish(run, ranks=1):
    """Returns the last step."""
    groups = range(run.status().replica_count)
    everyone = [f"{group}-{rank}" for group in groups for rank in range(ranks)]
    return run.orders.give_for_one_step(everyone, "args.steps = STEP")
