"""Loads what ftjobs generates with the installed torchtitan's loader."""

import importlib
import itertools
import logging
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from stand_in import IS_0_4 as USES_RECIPES

from ftjobs.jobs.torchtitan import RECIPE_MODULE, command
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UsageError

VERSION = version("torchtitan")
CHECKPOINTS = Path("/runs/llama 3/checkpoints")
GROUP, GROUPS, MIN_GROUPS = 3, 5, 2


def load(workspace, **settings):
    config = RunConfig(replica_count=GROUPS, min_replicas=MIN_GROUPS, nproc_per_node=8, **settings)
    module, args = command(config, workspace, GROUP, GROUPS, CHECKPOINTS)
    assert callable(importlib.import_module(module).main)
    if not USES_RECIPES:
        from torchtitan.config import ConfigManager

        return ConfigManager().parse_args(args)

    from torchtitan.config import ConfigLoader

    variables = {
        "REPLICA_GROUP_ID": GROUP,
        "NUM_REPLICA_GROUPS": GROUPS,
        "FTJOBS_MIN_REPLICAS": MIN_GROUPS,
        "FTJOBS_CHECKPOINT_DIR": CHECKPOINTS,
        "FTJOBS_PROCESS_GROUP": config.process_group,
        "FTJOBS_SEMI_SYNC_METHOD": config.semi_sync,
        "FTJOBS_NUM_FRAGMENTS": config.num_fragments,
    }
    with mock.patch.dict(os.environ, {k: str(v) for k, v in variables.items() if v is not None}):
        return ConfigLoader().load(args)


def check_every_mode(workspace):
    modes = [(None, 2, 1), ("local_sgd", 2, 1), ("diloco", 1, 1), ("diloco", 3, 3)]
    for backend, (method, asked, fragments) in itertools.product((None, "gloo", "nccl"), modes):
        loaded = load(
            workspace, process_group=backend, semi_sync_method=method, num_fragments=asked
        )
        ft = loaded.fault_tolerance
        assert ft.enable
        assert (ft.replica_id, ft.group_size, ft.min_replica_size) == (GROUP, GROUPS, MIN_GROUPS)
        assert (ft.process_group, ft.semi_sync_method) == (backend or "nccl", method)
        assert ft.num_fragments == fragments
        assert ft.sync_steps % fragments == 0  # DiLoCo refuses anything else
        assert loaded.parallelism.data_parallel_shard_degree == -1
        checkpoint = loaded.checkpointer if USES_RECIPES else loaded.checkpoint
        assert checkpoint.folder == str(CHECKPOINTS)
        assert not checkpoint.last_save_model_only
        if USES_RECIPES:
            assert ft.timeout_ms < 1000 * loaded.comm.train_timeout_seconds
            assert loaded.training.disable_cuda_graphs == (method is None)
        else:
            assert checkpoint.enable


def check_fragment_limit(workspace):
    loaded = load(workspace)
    if USES_RECIPES:
        from torchtitan.distributed.pipeline_parallel import (
            _generate_llm_fqn_per_model_part as split,
        )

        layers = len(loaded.model.layers)
    else:
        from torchtitan.distributed.pipeline_parallel import (
            generate_llm_fqn_per_model_part as split,
        )
        from torchtitan.protocols.train_spec import get_train_spec

        spec = get_train_spec(loaded.model.name)
        assert spec.fragment_fn
        layers = spec.model_args[loaded.model.flavor].n_layers
    for count in range(1, 12):
        ours = accepts(UsageError, load, workspace, semi_sync_method="diloco", num_fragments=count)
        assert ours == accepts(ValueError, split, count, layers, 1, 1), count


def accepts(refusal, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except refusal:
        return False
    return True


def check_own_recipe(workspace):
    (workspace / "own_recipe.py").write_text(
        f"from {RECIPE_MODULE} import join_run, llama3_torchft_replica_0\n"
        "def longer():\n"
        "    config = llama3_torchft_replica_0()\n"
        "    config.training.steps = 777\n"
        "    return join_run(config)\n"
    )
    sys.path.insert(0, str(workspace))
    loaded = load(workspace, args=["--module", "own_recipe", "--config", "longer"])
    assert (loaded.training.steps, loaded.fault_tolerance.replica_id) == (777, GROUP)
    assert loaded.checkpointer.folder == str(CHECKPOINTS)


def check_own_file_and_flags(workspace):
    file = workspace / "own.toml"
    file.write_text(
        '[model]\nname = "llama3"\nflavor = "8B"\n'
        '[fault_tolerance]\nreplica_id = 0\nsemi_sync_method = "diloco"\n'
    )
    args = ["--job.config-file", str(file), "--fault_tolerance.sync_steps", "40"]
    loaded = load(workspace, args=args)
    assert (loaded.model.name, loaded.model.flavor) == ("llama3", "8B")
    ft = loaded.fault_tolerance
    assert (ft.replica_id, ft.semi_sync_method, ft.sync_steps) == (GROUP, None, 40)


def main():
    logging.disable(logging.WARNING)  # the loaders repeat advice about their own defaults
    own_settings = check_own_recipe if USES_RECIPES else check_own_file_and_flags
    with tempfile.TemporaryDirectory() as directory:
        # The package comes from the wheel; this stands in for the rest of a checkout.
        workspace = Path(directory)
        for folder in ("torchtitan", "assets", "tests/assets/tokenizer"):
            (workspace / folder).mkdir(parents=True)
        (workspace / "torchtitan/train.py").touch()
        (workspace / "assets/version.txt").write_text(VERSION + "\n")
        os.chdir(workspace)
        for check in (check_every_mode, check_fragment_limit, own_settings):
            check(workspace)
            print(f"torchtitan {VERSION}: {check.__name__} passed")


if __name__ == "__main__":
    main()
