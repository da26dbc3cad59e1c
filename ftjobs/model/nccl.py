"""The settings of torch's NCCL backend under which a survivor outlives its peers' errors."""

# torch reads these whenever it makes a process group, so at every reconfigure.
SURVIVAL_SETTINGS = {
    # In any other mode, the watchdog ends a survivor for a dead peer's error. torchft aborts the
    # communicator itself.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # On by default. An error on any communicator then makes the monitor of the process's first
    # group write a dump and, eight minutes later, abort the process.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # The same monitor, for scripts that turn the dumps on again. The runner finds hangs.
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # The watchdog sleeps four times this for each failed collective, by default a minute. The
    # next reconfigure waits for it.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10",
}
