"""What `ftjobs check` finds. Its JSON is public."""

from typing import Literal

from pydantic import computed_field

from ftjobs.model.bases import Model


class Check(Model):
    name: str
    result: Literal["pass", "fail", "not checked"]
    # What was seen, or what went wrong.
    detail: str = ""
    # For a failure: what to change, the command that repeats the fault, and the run that has it.
    advice: str = ""
    repeat: str = ""
    run_id: str | None = None
    secs: float = 0


class Checks(Model):
    name: str
    checks: list[Check]
    # Pairs of a step and a value, by name: the clean run's, and the last faulty one's.
    clean_curves: dict[str, list[tuple[int, float | None]]] = {}
    faulty_curves: dict[str, list[tuple[int, float | None]]] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(each.result != "fail" for each in self.checks)
