"""The job file's keys. Their descriptions are the source of docs/job-file.md."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from ftjobs.model.bases import Model
from ftjobs.model.platforms import PLATFORMS, PlatformTraits

MAX_GROUPS = 4096
MAX_NODES = 4096
MAX_WORKERS_PER_NODE = 1024
_YEAR_SECS = 365 * 86400

if TYPE_CHECKING:
    SchedulerName = str
else:
    SchedulerName = Literal[("auto", *PLATFORMS)]
ProcessGroup = Literal["gloo", "nccl", "baby-gloo", "baby-nccl"]
SemiSyncMethod = Literal["diloco", "local_sgd"]
NotifyEvent = Literal["ended", "given-up", "rollback", "differs", "verdict", "stall", "save-failed"]


def _scalar_as_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _must_match(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {expected}")
        return text

    return AfterValidator(check)


def _one_worker_count_error(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    try:
        return handler(value)
    except ValidationError:
        raise ValueError(f"must be 1 to {MAX_WORKERS_PER_NODE}, auto, cpu or gpu") from None


def _check_ports(text: str) -> str:
    first, last = map(int, text.split("-"))
    if not 0 < first <= last < 65536:
        raise ValueError("must run from a lower to a higher port, within 1-65535")
    return text


def _check_curve(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a valid regular expression: {error}") from None
    if groups != 1:
        raise ValueError(r"must have one pair of brackets, around the number, as in loss=(\S+)")
    return pattern


def _with_scheme(address: str) -> str:
    match = re.fullmatch(r"(?:http://)?((?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5}))/?", address)
    if not match or int(match[2]) > 65535:
        raise ValueError("must look like http://host:29510")
    return f"http://{match[1]}"


Text = Annotated[str, BeforeValidator(_scalar_as_text), _must_match(r"[^\0]*", "free of NUL bytes")]
Line = Annotated[Text, _must_match(r"[^\n\r]+", "one line of text")]
Seconds = Annotated[float, Field(gt=0, le=_YEAR_SECS)]
EnvName = Annotated[str, _must_match(r"[^=\s\0]+", "a variable name")]
ModuleName = Annotated[str, _must_match(r"\w+(\.\w+)*", "a dotted module name")]
SlurmOptions = dict[
    Annotated[str, _must_match(r"(--)?[a-z][a-z0-9_-]+", "a long option such as partition")], Line
]
WorkerCount = Annotated[
    Annotated[int, Field(ge=1, le=MAX_WORKERS_PER_NODE)] | Literal["auto", "cpu", "gpu"],
    WrapValidator(_one_worker_count_error),
]
Curves = Annotated[
    dict[
        Annotated[Line, Field(max_length=60)],
        Annotated[Line, Field(max_length=500), AfterValidator(_check_curve)],
    ],
    Field(max_length=16),
]
# New values, by section and key.
Changes = dict[str, dict[str, Any]]
PortRange = Annotated[
    Text, _must_match(r"\d{1,5}-\d{1,5}", "like 20000-20100"), AfterValidator(_check_ports)
]


def _choices_in(annotation: Any) -> list[Any]:
    parts = get_args(annotation)
    return (
        [*parts]
        if get_origin(annotation) is Literal
        else [c for p in parts for c in _choices_in(p)]
    )


class Section(Model):
    """Defaults use `model_construct`, so that a command which reads no config builds none."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @field_validator("*", mode="before")
    @classmethod
    def _in_any_letter_case(cls, value: Any, info: ValidationInfo) -> Any:
        choices = _choices_in(cls.model_fields[info.field_name or ""].annotation)
        spelling = {each.lower(): each for each in choices}

        def spelt(word: Any) -> Any:
            return spelling.get(word.lower(), word) if isinstance(word, str) else word

        return [*map(spelt, value)] if isinstance(value, list) else spelt(value)


class Resources(Section):
    gpu: int | None = Field(None, ge=0, le=1024)
    """GPUs per node. Unset: one per worker on Slurm nodes that have GPUs, or with NCCL."""
    cpu: int | None = Field(None, ge=1, le=65536)
    """CPUs per node. Unset: one per worker on Slurm, no request on Kubernetes."""
    memory_mb: int | None = Field(None, ge=1)
    """Memory per node. Unset: the cluster's default."""


class Slurm(Section):
    sbatch: SlurmOptions = {}
    """sbatch options for the groups, by long name. `true` makes a bare flag."""
    srun: SlurmOptions = {}
    """srun options for the groups, such as pyxis' `container-image`."""
    control_sbatch: SlurmOptions = {}
    """sbatch options for the runner and the lighthouse, over the groups' placement options."""


class Kubernetes(Section):
    context: Line | None = None
    """The kubeconfig's context. Unset: the one that is current when the run starts."""
    namespace: Annotated[Text, _must_match(r"[a-z0-9-]{1,63}", "a namespace's name")] | None = None
    """Unset: the context's namespace."""
    image: Line | None = None
    """An image with ftjobs and, without `snapshot`, your script. Required."""
    pvc: Line | None = None
    """A ReadWriteMany claim, for the history, logs and checkpoints. Required."""
    image_pull_secrets: list[Line] = []
    """Names of Secrets for pulling the image."""
    priority_class: Line | None = None
    """The PriorityClass of every pod."""
    tolerations: list[dict[str, Any]] = []
    """Tolerations of every pod, as Kubernetes spells them."""
    volumes: list[dict[str, Any]] = []
    """Mounted in every pod. Each is a `mountPath`, `readOnly` or `subPath`, and a volume source."""
    node_selector: dict[Line, Text] = {}
    """Node labels that the groups need."""
    labels: dict[Line, Text] = {}
    """Labels of the groups' Jobs and pods, such as Kueue's queue name."""
    pod_patch: dict[str, Any] = {}
    """Merged into every pod, after the keys above. The container's name is `ftjobs`."""
    group_pod_patch: dict[str, Any] = {}
    """Merged into the groups' pods, after `pod_patch`."""
    network_policy: bool = True
    """A NetworkPolicy lets only the run's own pods connect to the groups'."""


class Network(Section):
    interface: Line | None = None
    """The interface for all traffic between nodes: heals, managers, Gloo, NCCL and ftjobs' own."""
    ports: PortRange | None = None
    """Ports for the runner, the lighthouse, the stores and the managers, as `20000-20100`."""


class Lighthouse(Section):
    address: Annotated[str, AfterValidator(_with_scheme)] | None = None
    """Your own lighthouse. Unset: ftjobs starts one, with the settings below."""
    heartbeat_timeout_secs: Seconds = 1
    """Silence after which a group is left out of the quorum."""
    join_timeout_secs: Seconds = 60
    """How long a quorum waits for a live straggler."""
    quorum_tick_ms: int = Field(100, ge=1, le=60_000)
    """How often the lighthouse looks for a quorum."""


class Recovery(Section):
    max_restarts: int | None = Field(None, ge=0)
    """Restarts of groups over the whole run. Unset: no limit."""
    max_restarts_without_progress: int = Field(3, ge=0)
    """Restarts in a row of one group that commits no new step."""
    startup_timeout_secs: Seconds = 1800
    """Time from a worker's start to its first quorum request."""
    hang_timeout_secs: Seconds = 600
    """How long a rank may keep the others waiting, and how long rounds may keep failing."""
    node_timeout_secs: Seconds = 3
    """How long nobody can reach an agent before its node counts as lost."""
    spare_wait_secs: Seconds = 3600
    """With `spare_nodes`, how long a group keeps its healthy nodes while no spare is ready."""
    health_check_secs: Seconds = 120
    """How long `health_check` may take before the node counts as unfit."""
    stop_grace_secs: Seconds = 30
    """Time from SIGTERM to SIGKILL."""
    finish_grace_secs: Seconds = 600
    """Time the other groups get to finish once one has. One that still writes gets longer."""
    warning_secs: Seconds = 120
    """How long before a time limit the workers are warned, at the latest."""
    warning_signal: Literal["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2"] = "SIGTERM"
    """The signal that warns them."""
    checkpoints: bool = True
    """Save the state that the script registers with torchft, and go on from it."""
    checkpoint_secs: Seconds | None = None
    """Time between those saves. Unset: from the measured cost of one, and a minute at least."""
    state_dir: Line | None = None
    """Where they go. Unset: beside `checkpoint_dir` if it is given, else in the run's directory."""
    allow_restart_from_zero: bool = False
    """Go on from step 0 when every group is lost and no checkpoint is offered."""
    assist: bool = True
    """Off: torchft's recovery paths run untouched."""
    finish_step: bool | None = None
    """Survivors finish a step without a member that is gone. Unset: on for Gloo, off for NCCL."""
    overlap_allreduces: bool | None = None
    """torchft's DDP reduces during the backward pass. Unset: on for CPUs, off for GPUs."""
    leave_behind_secs: Seconds | None = None
    """How long the others wait for a laggard. Unset: from the run's own step and heal times."""
    guard_gradients: bool = True
    """Commit no step in which a group's gradients are NaN, infinite or a spike."""
    pause_at_step: int | None = Field(None, ge=1)
    """Training stands after this step, until `ftjobs set` raises it. `check` paces its runs so."""
    warm_start: bool = True
    """Off: every attempt is a fresh interpreter."""
    preload: list[ModuleName] = []
    """More modules to import once, before workers are forked."""


class Notify(Section):
    command: Text | None = None
    """A shell command. It gets each notification as JSON on its standard input."""
    urls: Annotated[list[Line], Field(max_length=16, repr=False)] = []
    """Apprise's URLs for mail, Slack, webhooks and more, 16 at most. They are kept secret."""
    events: list[NotifyEvent] | None = None
    """Unset: `ended`, `given-up`, `rollback`, `differs`, `verdict`, `stall` and `save-failed`."""

    @property
    def has_receivers(self) -> bool:
        return bool(self.command or self.urls)

    def wants(self, event: str) -> bool:
        return self.has_receivers and (self.events is None or event in self.events)


# Running workers and relays were built on these, so `ftjobs set` cannot change them.
FIXED_RECOVERY_KEYS = ["assist", "finish_step", "guard_gradients", "warm_start", "preload"]
FIXED_RECOVERY_KEYS += ["checkpoints", "state_dir", "overlap_allreduces"]


class RunConfig(Section):
    version: int = Field(1, ge=1, le=1)
    """The job file's format."""
    name: Annotated[Line, Field(max_length=200)] | None = None
    """Unset: the script's name."""
    script: Line | None = None
    """The training script. With neither this nor `module`, the bundled trainer runs."""
    module: ModuleName | None = None
    """A module to run as `python -m` would."""
    no_python: bool = False
    """Run `script` as a program. It gets no worker hooks and no warm start."""
    args: list[Text] = []
    """The script's arguments. `{replica_id}` and `{replica_count}` are filled in."""
    env: dict[EnvName, Text] = {}
    """Variables for the workers. `{replica_id}` and `{replica_count}` are filled in."""
    workspace_dir: Line | None = None
    """The workers' working directory. Unset: the job file's directory, or the current one."""
    snapshot: bool = False
    """Run every attempt from a copy of the whole workspace. Python files are frozen in any case."""
    checkpoint_dir: Line | None = None
    """The workers' `$FTJOBS_CHECKPOINT_DIR`. Unset: inside the run's directory."""
    setup: list[Text] = []
    """Lines of bash, such as `module load cuda`. What they export reaches the workers."""
    python: Line | None = None
    """The interpreter on the nodes. Unset: the current one, or `python` on Kubernetes."""
    replica_count: int = Field(2, ge=1, le=MAX_GROUPS)
    """Replica groups."""
    min_replicas: int = Field(1, ge=1, le=MAX_GROUPS)
    """Groups needed for a step."""
    nodes: int = Field(1, ge=1, le=MAX_NODES)
    """Nodes per group."""
    spare_nodes: Annotated[int, Field(ge=0, le=MAX_NODES)] = 0
    """Idle nodes for the whole run, each ready to take the place of one that fails."""
    health_check: Annotated[Text, _must_match(r"(?s).*\S.*", "a command")] | None = None
    """Bash that exits with 0 on a fit node. It runs at a node's start and after each failure."""
    nproc_per_node: WorkerCount = 1
    """Workers per node: a number, `auto`, `cpu` or `gpu`."""
    scheduler: SchedulerName = "auto"
    """`auto` is Slurm when its controller answers, otherwise local."""
    process_group: ProcessGroup | None = None
    """The process group between replica groups, for scripts that ask."""
    enable_semi_sync: bool | None = None
    """Unset: on when `semi_sync_method` is named."""
    semi_sync_method: SemiSyncMethod | None = None
    """Unset: `diloco` when semi-sync is on."""
    num_fragments: int = Field(2, ge=1, le=1024)
    """DiLoCo's model fragments."""
    verify: bool | Literal["auto"] = "auto"
    """Compare the groups' trained tensors, and repair them. `true` also fails on other entries."""
    verify_every: int = Field(50, ge=1)
    """Most steps between comparisons. There are more after each change of membership."""
    verify_ignore: list[Line] = []
    """Globs of state entries that are local by design, which are not compared."""
    curves: Curves = {}
    """Numbers for the report to draw, 16 at most: a name, and a pattern such as `loss=(\\S+)`."""
    log_limit_mb: int = Field(256, ge=1)
    """Size at which a rank's log is rotated. One older part is kept."""
    metrics_port: int | None = Field(None, ge=0, le=65535)
    """Serve Prometheus metrics from the runner. 0 picks a free port."""
    resources: Resources = Resources.model_construct()
    slurm: Slurm = Slurm.model_construct()
    kubernetes: Kubernetes = Kubernetes.model_construct()
    network: Network = Network.model_construct()
    lighthouse: Lighthouse = Lighthouse.model_construct()
    recovery: Recovery = Recovery.model_construct()
    notify: Notify = Notify.model_construct()

    @model_validator(mode="after")
    def _check_combinations(self) -> RunConfig:
        if self.min_replicas > self.replica_count:
            raise ValueError(
                f"min_replicas: {self.min_replicas} is above replica_count; "
                f"lower it to {self.replica_count} or add groups"
            )
        if self.script and self.module:
            raise ValueError("module: a script is given too; keep one of them")
        if self.no_python and not self.script:
            raise ValueError("no_python: name the program to run as the script")
        if self.enable_semi_sync is False and self.semi_sync_method:
            raise ValueError("semi_sync_method: enable_semi_sync is off; drop one of them")
        return self

    @property
    def semi_sync(self) -> SemiSyncMethod | None:
        return self.semi_sync_method or ("diloco" if self.enable_semi_sync else None)

    @property
    def uses_nccl(self) -> bool:
        return self.process_group in ("nccl", "baby-nccl")

    @property
    def platform(self) -> PlatformTraits:
        return PLATFORMS.get(self.scheduler, PlatformTraits())

    @property
    def runs_in_container(self) -> bool:
        return self.platform.remote or any("container" in option for option in self.slurm.srun)

    def with_changes(self, changes: Changes) -> RunConfig:
        """The values must have been checked."""
        sections = {name: getattr(self, name).model_copy(update=changes[name]) for name in changes}
        return self.model_copy(update=sections)

    def with_a_gpu_per_worker(self) -> RunConfig:
        count = self.nproc_per_node if isinstance(self.nproc_per_node, int) else 1
        return self.with_changes({"resources": {"gpu": count}})
