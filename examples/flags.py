"""The command line that the training scripts share."""

import argparse


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def common_flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--steps", type=positive_int, help="commits to train for; unset: until stopped")
    add("--step-secs", type=float, default=0.1, help="least time per batch, as if on a big model")
    add("--log-every", type=positive_int, default=10, help="commits between log lines")
    add("--timeout-secs", type=float, default=60, help="for collectives, commits and healing")
    return parser
