"""What `notify.command` gets on its standard input. Its keys are public."""

from typing import Literal

from ftjobs.model.bases import Model
from ftjobs.model.config import NotifyEvent
from ftjobs.model.events import Outcome


class Notification(Model):
    event: NotifyEvent | Literal["test"]
    run_id: str
    name: str
    step: int = 0
    outcome: Outcome | None = None
    message: str
    # The script's last traceback, or its last lines.
    error: str = ""
    # How many of this kind it stands for. The other keys are the latest one's.
    count: int = 1

    @property
    def title(self) -> str:
        return f"ftjobs {self.run_id}: {self.outcome if self.event == 'ended' else self.event}"

    @property
    def body(self) -> str:
        repeats = f" (the latest of {self.count})" if self.count > 1 else ""
        return f"At step {self.step}: {self.message}{repeats}\n\n{self.error}".rstrip()
