"""What agents wrote to disk, for a runner that could not hear them."""

import contextlib

from pydantic import ValidationError

from ftjobs.control.journal import Journal
from ftjobs.history.files import warn_of_damage
from ftjobs.history.run_dir import RunDir
from ftjobs.model import events as ev
from ftjobs.model.agent_messages import Round, Update
from ftjobs.runner.agent_hub import AgentHub


def take_backlogs(run: RunDir, hub: AgentHub, journal: Journal) -> None:
    """Those of agents that exited while the run had no runner."""
    files, reports = list(run.backlogs.glob("*.json")), []
    for file in files:
        try:
            group, launch, node, *spare = map(int, file.stem.split("."))
            update = Update.model_validate_json(file.read_bytes())
        except ValueError:
            warn_of_damage(file, loss := "what it told of is missing from the history")
            journal.notice(f"{file} is damaged, so {loss}")  # no console listens to these yet
            continue
        whose = ((group, launch, node), spare[0] if spare else None)
        reports += [(*whose, report) for _, report in update.reports]
    hub.take_backlog(reports)
    for file in files:
        file.unlink()


def take_last_step(run: RunDir, hub: AgentHub, journal: Journal, event: ev.Event) -> None:
    """A group that is lost may have trained on unheard. Nobody may go on from before that."""
    if not isinstance(event, ev.AgentLost | ev.JobEnded):
        return
    state = journal.state
    lost = state.find_launch(event.group, event.launch)
    group = state.groups.get(lost.serves[0] if lost and lost.serves else event.group)
    if not (group and (attempt := group.live_attempt)):
        return
    with contextlib.suppress(OSError, ValidationError):
        last = Round.model_validate_json(run.progress_file(group.number).read_bytes())
        if last.step > state.step:
            launch = attempt.launch
            hub.take_backlog([((*launch.key, 0), launch.stand_ins.get(0), last)])
