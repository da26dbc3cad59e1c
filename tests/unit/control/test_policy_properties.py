"""The policy under any order of exits, late and repeated events, failed polls and crashes."""

from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from ftjobs.control import fold
from ftjobs.history.records import encode
from ftjobs.model import events as ev
from tests.unit.control.driver import Driver

EVENT = TypeAdapter(ev.Stored)
GROUPS = 3
MAX_RESTARTS = 4
WITHOUT_PROGRESS = 2
ACTIONS = [
    *("connect", "ready", "offer", "commit", "crash", "exit", "hang", "leave", "lose") * 3,
    *("job-end", "wait", "wait", "repeat", "repeat", "submit-fails", "resume", "scale", "limit"),
    *("complete", "stop"),
]
JOB_ENDS = ["job-failed", "preempted", "cancelled", "node-lost", "time-limit", "not-submitted"]
OBSERVATIONS = (ev.WorkerFailed, ev.WorkersExited, ev.JobEnded, ev.AgentLost, ev.AgentLeaving)
steps = st.tuples(st.sampled_from(ACTIONS), st.integers(-1, GROUPS - 1), st.integers(0, 1000))


def act(run, action, group, number):
    state, slot = run.state, run.state.groups[group]
    node = number % state.nodes_of(group)
    launch = run.launch(group)
    if action == "wait":  # which is also all that a failed poll amounts to
        run.after(number / 5)
    elif action == "resume":
        run.tell(ev.RunnerStarted(generation=state.generation + 1))
    elif action == "scale" and not state.ending:
        run.tell(ev.Scaled(replica_count=1 + number % GROUPS))
    elif action == "stop" and number % 4 == 0:
        run.tell(ev.RunEnding(outcome="stopped", message=""))
    elif action == "repeat":
        past = [e for e in run.history if isinstance(e, (*OBSERVATIONS, ev.StepOffered))]
        run.tell(*(event.model_copy() for event in past[number % (len(past) or 1) :][:1]))
    elif action == "connect":
        run.connect(group)
    elif action == "submit-fails":
        run.tell(ev.SubmitFailed(**launch, message="no", rejected=number % 2))
    elif action == "job-end":
        run.tell(ev.JobEnded(**launch, cause=JOB_ENDS[number % len(JOB_ENDS)]))
    elif action == "limit":
        run.tell(
            ev.JobSeen(**launch, running=True, expires_at=run.now + number, time_limit_secs=1000)
        )
    elif action == "leave":
        run.tell(ev.AgentLeaving(**launch, node=node))
    elif action == "lose":
        run.tell(ev.AgentLost(**launch, node=node, cause="node-lost"))
    elif slot.attempt is None:
        return
    elif action == "ready":
        run.tell(ev.ServiceReady(**run.attempt(group), address="host:1"))
    elif action == "crash":
        run.crash(group)
    elif action == "exit":
        run.tell(ev.WorkersExited(**run.attempt(group), node=node))
    elif group == ev.LIGHTHOUSE:
        return
    elif action == "hang":
        run.tell(ev.HangDetected(**run.attempt(group), cause="hung", detail=""))
    elif action == "offer":
        run.offer(group, min(number % 12, state.step))
    elif action == "commit" and not state.rolling_back:
        running = [g.number for g in state.trainers() if g.attempt and g.attempt.running]
        if running:
            run.commit(*running)
    elif action == "complete":
        run.tell(*run.exits(group, completed=True))


def check_history(history):
    """From the records alone, with none of the fold's bookkeeping."""
    live_launches, live_attempts, last_cause, fruitless = {}, set(), {}, {}
    ending, best_step, restarts_after_failures = False, 0, 0
    best_at_start = {}
    for event in history:
        group = getattr(event, "group", None)
        match event:
            case ev.RunEnding():
                ending = True
            case ev.StepCommitted():
                best_step = max(best_step, event.step)
            case ev.Scaled():
                last_cause.clear(), fruitless.clear()  # a group that is added again starts afresh
            case ev.LaunchRequested():
                assert not ending
                live_launches.setdefault(group, set()).add(event.launch)
                assert len(live_launches[group]) <= 2  # one in use, and its successor
            case ev.LaunchRetired():
                live_launches[group].remove(event.launch)
            case ev.AttemptStopping() if group != ev.LIGHTHOUSE:
                last_cause[group] = event.cause
                progressed = best_step > best_at_start[group]
                so_far = 0 if progressed else fruitless.get(group, 0)
                fruitless[group] = so_far + (event.cause in ("crashed", "hung"))
            case ev.AttemptStarted():
                assert not ending and group not in live_attempts
                assert event.launch in live_launches[group]
                live_attempts.add(group)
                best_at_start[group] = best_step
                restarts_after_failures += last_cause.pop(group, "") in (
                    "crashed",
                    "hung",
                    "node-lost",
                )
                assert restarts_after_failures <= MAX_RESTARTS
                assert fruitless.get(group, 0) <= WITHOUT_PROGRESS
            case ev.AttemptEnded():
                live_attempts.remove(group)


@settings(max_examples=150)
@given(st.lists(steps, min_size=20, max_size=60), st.booleans(), st.sampled_from([1, 2]))
def test_invariants_hold_and_a_replay_gives_the_same_state(script, trained, nodes):
    run = Driver(
        GROUPS, 1, nodes, max_restarts=MAX_RESTARTS, max_restarts_without_progress=WITHOUT_PROGRESS
    )
    if trained:
        run.train()
    for step in script:
        act(run, *step)
    check_history(run.history)

    stored = [EVENT.validate_json(encode(event)) for event in run.history]
    replayed = fold.replay(run.header, stored)
    assert replayed == run.state

    # Whatever happened, a stop comes to an end once the jobs are gone.
    run.tell(ev.RunEnding(outcome="stopped", message=""))
    run.after(1000)
    run.after(1000)
    for launch in list(run.state.launches()):
        run.tell(ev.JobEnded(group=launch.group, launch=launch.number, cause="run-ended"))
    assert run.state.ended
