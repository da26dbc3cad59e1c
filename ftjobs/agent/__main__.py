"""The command of every group's job, and of the lighthouse's."""

import argparse
import asyncio
import gc
import logging
import os
import queue
import signal
import sys
import time
import traceback
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path

from ftjobs.model.errors import FtjobsError
from ftjobs.worker.process import processes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ftjobs.agent")
    parser.add_argument("--run-dir", type=Path)
    parser.add_argument("--group", type=int, required=True)
    parser.add_argument("--launch", type=int, default=0)
    parser.add_argument("--node", type=int, required=True)
    parser.add_argument("--inside", type=int, nargs=2, metavar=("GROUP", "LAUNCH"))
    # Without a runner:
    parser.add_argument("--name")
    parser.add_argument("--store-host-variable")
    parser.add_argument("--store-port", type=int)
    return parser.parse_args()


def main() -> None:
    gc.set_threshold(100_000)  # collecting during the imports would take a sixth of their time
    from ftjobs.agent.serving import serve_alone, serve_run
    from ftjobs.history.run_dir import RunDir

    args = parse_arguments()
    log_writer = _log_from_a_thread(f"%(asctime)s agent {args.node}: %(message)s")
    processes.adopt_orphans()
    code = 1
    try:
        key = args.group, args.launch, args.node
        run = args.run_dir and RunDir(args.run_dir)
        serving = serve_run(run, key, args.inside) if run else serve_alone(args)
        code = asyncio.new_event_loop().run_until_complete(serving)
    except FtjobsError as error:
        logging.error("%s", error)
    except Exception:
        traceback.print_exc()
    finally:
        _kill_descendants()
        log_writer.stop()
        sys.stdout.flush()
        os._exit(code)  # gRPC's threads can hold up a normal exit


def _log_from_a_thread(pattern: str) -> QueueListener:
    """The log is on the shared disk, and a stall there must not silence the agent."""
    lines: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.basicConfig(level=logging.INFO, format=pattern, handlers=[QueueHandler(lines)])
    writer = QueueListener(lines, logging.StreamHandler())
    writer.start()
    return writer


def _kill_descendants() -> None:
    deadline = time.monotonic() + 10
    while processes.signal_descendants(signal.SIGKILL) and time.monotonic() < deadline:
        time.sleep(0.005)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return


if __name__ == "__main__":
    main()
