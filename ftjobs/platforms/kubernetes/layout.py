"""Names and paths that the client's machine and the pods must agree on."""

from pathlib import Path

from ftjobs.history.run_dir import RunDir

CONTAINER = "ftjobs"
RUN_LABEL = "ftjobs/run"
ROLE_LABEL = "ftjobs/role"

CLAIM_MOUNT = Path("/mnt/ftjobs")
SECRET_MOUNT = Path("/etc/ftjobs")
PRIVATE_FILES = ("token", "config.json")
# The history's first record, and the settings by which a client reaches the run.
HEADER_FILE = "header.json"
SETTINGS_FILE = "kubernetes.json"

# Set in the runner's pod alone: the uid of the ConfigMap that owns the run's objects.
OWNER_VARIABLE = "FTJOBS_OWNER_UID"


def directory_in_pods(run_id: str) -> RunDir:
    return RunDir(CLAIM_MOUNT / run_id)


def selector(run_id: str, *roles: str) -> str:
    by_role = f",{ROLE_LABEL} in ({','.join(roles)})" if roles else ""
    return f"{RUN_LABEL}={run_id}{by_role}"
