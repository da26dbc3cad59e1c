"""Spares the fork server of a lean test script the imports that it has no use for.

They are two thirds of a start. The tests that are not lean import everything.
"""

import json
import os
import sys
from types import SimpleNamespace

if any("ftjobs.worker.process.fork_server" in argument for argument in sys.orig_argv):
    settings = json.loads(sys.argv[2])
    settings["preload"] = [name for name in settings["preload"] if not name.startswith("torch.")]
    sys.argv[2] = json.dumps(settings)
    # The rules for tensors that have no data, and torchft's exporter for OpenTelemetry.
    if not os.path.exists("/dev/nvidiactl"):  # nobody has tried that with a GPU
        sys.modules["torch._meta_registrations"] = SimpleNamespace()
    exporter = SimpleNamespace(OTLPLogExporter=None)
    sys.modules["opentelemetry.exporter.otlp.proto.http._log_exporter"] = exporter
