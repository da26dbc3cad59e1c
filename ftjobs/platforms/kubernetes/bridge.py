"""Runs in a pod, under `exec`, and answers a client's requests, one line of JSON each."""

import select
import sys

from pydantic import BaseModel

from ftjobs.history.run_dir import RunDir
from ftjobs.model.client_messages import Reply, Request
from ftjobs.model.errors import UnreachableError, UsageError
from ftjobs.network.rpc import call_runner
from ftjobs.platforms.kubernetes import layout, mirroring

# A client that loses its network closes nothing.
_IDLE_SECS = 300


class Question(BaseModel):
    """A request for the runner, or else for the files that match `patterns`."""

    request: Request | None = None
    timeout_secs: float = 0
    patterns: list[str] = []
    have: dict[str, mirroring.Mark] = {}
    # Records that end the history of a run with no runner, and the size that they follow.
    last_records: tuple[int, str] | None = None


class Answer(BaseModel):
    reply: Reply | None = None
    unreachable: str | None = None
    changes: list[mirroring.Change] = []
    more: bool = False


def answer(run: RunDir, question: Question) -> Answer:
    if question.request:
        return _from_runner(run, question.request, question.timeout_secs)
    if question.last_records and run.history.exists():
        _end_history(run, *question.last_records)
    changes, more = mirroring.changes(run.path, question.patterns, question.have)
    return Answer(changes=changes, more=more)


def _from_runner(run: RunDir, request: Request, timeout_secs: float) -> Answer:
    record = run.runner_record()
    if record is None or record.released:
        return Answer(unreachable=f"{run.run_id} has no runner at the moment")
    try:
        return Answer(reply=call_runner(record.address, run.token(), request, timeout_secs))
    except UnreachableError as error:
        return Answer(unreachable=str(error))
    except UsageError as error:
        return Answer(reply=Reply(error=str(error)))


def _end_history(run: RunDir, size: int, records: str) -> None:
    with run.history.open("r+b") as file:
        file.seek(size)
        if b"\n" not in file.read():  # or another client has ended it
            file.seek(size)
            file.write(records.encode())
            file.truncate()


def main() -> None:
    run = layout.directory_in_pods(sys.argv[1])
    while select.select([sys.stdin], [], [], _IDLE_SECS)[0] and (line := sys.stdin.readline()):
        print(answer(run, Question.model_validate_json(line)).model_dump_json(), flush=True)
