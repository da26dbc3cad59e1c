import pytest

from ftjobs.doctor.timeouts import check_timeouts
from ftjobs.model.config_loading import load_config


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("name=defaults", None),
        ("lighthouse.heartbeat_timeout_secs=0.15", "raise lighthouse.heartbeat_timeout_secs"),
        ("lighthouse.join_timeout_secs=0.5", "raise lighthouse.join_timeout_secs"),
        ("recovery.node_timeout_secs=0.5", "raise recovery.node_timeout_secs"),
        ("recovery.assist=false", "set TORCHFT_QUORUM_TIMEOUT_SEC above"),
        ("env.TORCHFT_QUORUM_TIMEOUT_SEC=300", "set TORCHFT_QUORUM_TIMEOUT_SEC above"),
        ("env.TORCHFT_QUORUM_TIMEOUT_SEC=900", None),
        ("env.TORCH_NCCL_ASYNC_ERROR_HANDLING=1", "unset TORCH_NCCL_ASYNC_ERROR_HANDLING"),
        ("env.TORCH_DISTRIBUTED_DEBUG=DETAIL", "unset TORCH_NCCL_DESYNC_DEBUG and"),
        ("env.TORCH_NCCL_DUMP_ON_TIMEOUT=1", None),
        ("env.TORCH_NCCL_ENABLE_MONITORING=1", "raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"),
        (
            "env.TORCH_NCCL_ENABLE_MONITORING=1 env.TORCH_NCCL_DUMP_ON_TIMEOUT=1",
            "unset TORCH_NCCL_ENABLE_MONITORING or",
        ),
        ("env.TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=15000", "lower TORCH_NCCL_WAIT_TIMEOUT_DUMP"),
        ("env.TORCH_NCCL_NONBLOCKING_TIMEOUT=0.5", "set TORCH_NCCL_NONBLOCKING_TIMEOUT"),
        ("env.TORCH_NCCL_NONBLOCKING_TIMEOUT=1800", "set TORCH_NCCL_NONBLOCKING_TIMEOUT"),
        ("env.TORCH_NCCL_ASYNC_ERROR_HANDLING=1 process_group=gloo", None),
    ],
)
def test_timeouts(setting, advice):
    (finding,) = check_timeouts(load_config(settings=setting.split()))
    assert finding.advice == advice or finding.advice.startswith(advice)
