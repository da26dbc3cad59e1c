"""What a stage sees of the adapter and the agent."""

from datetime import timedelta
from types import SimpleNamespace

from torch.distributed import HashStore, ReduceOp, Work

from ftjobs.worker.adapter.script_thread import ScriptThread
from ftjobs.worker.adapter.stages import Quorum, Reduction, Vote


class Link(list):
    send = warn = list.append

    def of(self, kind):
        return [message for message in self if isinstance(message, kind)]


class Torchft:
    """The public methods of its Manager."""

    def __init__(self, step):
        self.step, self.error, self.participants = step, None, 3

    def current_step(self):
        return self.step

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]

    def report_error(self, error):
        self.error = error

    def errored(self):
        return self.error

    def num_participants(self):
        return self.participants

    def is_participating(self):
        return True

    def wait_quorum(self):
        pass


def manager(step=7, **fields):
    group = SimpleNamespace(is_gloo=False, is_nccl=False, is_baby=False, child=None, timeout=None)
    group.errored, group.native = lambda: None, None
    usual = {"rank": 0, "ranks": 1, "min_groups": 1, "quorum_id": 5, "failed_commits": 0}
    usual |= {"contributors": 3, "contributes": True, "timeout": timedelta(seconds=60)}
    usual |= {"script": ScriptThread(), "had_the_longest_share": True, "leads_between_steps": False}
    return SimpleNamespace(public=Torchft(step), group=group, store=HashStore(), **usual | fields)


def quorum(step=7, has_healer=False, **roles):
    roles = {"heal": False, "recover_dst_replica_ranks": []} | roles
    return Quorum(5, step, 0, 3, "", has_healer, roles, device=-1)


def reduction(tensor, operation=ReduceOp.AVG):
    return Reduction(tensor, operation)


def vote():
    return Vote(8, True, timedelta(seconds=60))


class Done(Work):
    def is_completed(self):
        return True

    def wait(self):
        return True


class Adding:
    """A process group whose other members give this much in all."""

    def __init__(self, others):
        self.others = others

    def allreduce(self, tensors, options):
        tensors[0].add_(self.others)
        return Done()
