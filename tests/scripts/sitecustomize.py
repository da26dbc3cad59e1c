"""Spares the lean test trainer's fork server the import of torch._dynamo, which doubles a start."""

import json
import sys

if any("ftjobs.worker.process.fork_server" in argument for argument in sys.orig_argv):
    settings = json.loads(sys.argv[2])
    settings["preload"] = [name for name in settings["preload"] if not name.startswith("torch.")]
    sys.argv[2] = json.dumps(settings)
