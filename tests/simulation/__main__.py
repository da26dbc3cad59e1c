"""Runs random episodes: `python -m tests.simulation --faults 100000`, or one with `--seed N`."""

import argparse
import collections
import logging
import multiprocessing
import sys
import time

from tests.simulation.faults import FAULTS_PER_EPISODE, run_episode


def outcome(seed):
    try:
        world = run_episode(seed, say=lambda line: None)
    except Exception as error:
        return seed, f"{type(error).__name__}: {error}", {}
    counts = {
        "faults": world.faults,
        "steps": world.checkers.step,
        "simulated secs": world.loop.now,
    }
    return seed, None, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=2000, help="at least this many")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seed", type=int, help="run only this one, and print its trace")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    logging.disable()  # the agents' own lines
    if options.seed is not None:
        run_episode(options.seed)
        return 0
    totals, failed, started = collections.Counter(), 0, time.monotonic()
    seed = options.first_seed
    with multiprocessing.Pool(options.processes) as pool:
        while (missing := options.faults - totals["faults"]) > 0 and not failed:
            seeds = range(seed, seed := seed - -missing // FAULTS_PER_EPISODE)
            for each, error, counts in pool.imap_unordered(outcome, seeds):
                totals.update(counts)
                if error:
                    failed += 1
                    print(f"seed {each}: {error}", flush=True)
    figures = ", ".join(f"{count:,.0f} {name}" for name, count in totals.items())
    print(
        f"seeds {options.first_seed} to {seed - 1}: {figures}; {failed} broke an invariant; "
        f"{time.monotonic() - started:.0f} s"
    )
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
