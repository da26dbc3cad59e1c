from ftjobs.control import code_changes
from ftjobs.model import events as ev
from tests.unit.control.driver import Driver


def test_a_program_that_changes_is_named_with_the_group_that_runs_the_old_one():
    run = Driver().train()

    def report(group, digest):
        seen = ev.CodeSeen(**run.attempt(group), files={"run.sh": digest})
        run.tell(*code_changes.news_in(run.state, seen))
        return list(code_changes.warnings(run.state))

    assert report(0, "old") == report(1, "old") == []
    run.after(1)
    run.crash(0)
    assert report(0, "new") == [
        "run.sh changed under the run, and group 1 still runs the code from before"
    ]
