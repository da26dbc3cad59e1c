"""Spares a lean test script the imports that it has no use for.

They are two thirds of a start. The tests that are not lean import everything.
"""

import json
import os
import sys
from types import ModuleType, SimpleNamespace

if any("ftjobs.worker.process.fork_server" in argument for argument in sys.orig_argv):
    settings = json.loads(sys.argv[2])
    settings["preload"] = [name for name in settings["preload"] if not name.startswith("torch.")]
    sys.argv[2] = json.dumps(settings)

# torchft's exporter for OpenTelemetry.
exporter = SimpleNamespace(OTLPLogExporter=None)
sys.modules["opentelemetry.exporter.otlp.proto.http._log_exporter"] = exporter
if not os.path.exists("/dev/nvidiactl"):  # nobody has tried the rest with a GPU
    # The rules for tensors that have no data.
    sys.modules["torch._meta_registrations"] = SimpleNamespace()
    # Optimizers and DDP import the compiler only to tell it what to skip.
    compiler = sys.modules["torch._dynamo"] = ModuleType("torch._dynamo")
    compiler.disable = lambda function, *_, **__: function
    compiler.graph_break = lambda: None
    compiler.utils = SimpleNamespace(get_optimize_ddp_mode=lambda: "ddp_optimizer")
    compiler.trace_rules = SimpleNamespace(clear_lru_cache=lambda: None)
