"""The command of a runner's job: a supervisor, and under it the runner that it brings back."""

import argparse
import gc
import sys
from pathlib import Path

from ftjobs.model.errors import FtjobsError
from ftjobs.model.terminal import say
from ftjobs.runner.supervisor import CRASHED, supervise


def _run(args: argparse.Namespace) -> int:
    """`detached` is imported late, so that a supervisor that only waits stays small."""
    if not (args.supervised or args.create):
        return supervise(args.run_dir)
    from ftjobs.runner.detached import create_or_find, serve

    return serve(args.run_dir) if args.supervised else supervise(create_or_find(args.create))


def main() -> int:
    gc.set_threshold(100_000)  # collecting during the imports would take a sixth of their time
    parser = argparse.ArgumentParser(prog="ftjobs.runner")
    parser.add_argument("--run-dir", type=Path)
    parser.add_argument("--create", metavar="RUN_ID")
    parser.add_argument("--supervised", action="store_true")
    try:
        return _run(parser.parse_args())
    except FtjobsError as error:
        say(f"Error: {error}")
        return error.exit_code
    except Exception:
        sys.excepthook(*sys.exc_info())
        return CRASHED


if __name__ == "__main__":
    sys.exit(main())
