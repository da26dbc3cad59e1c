"""What the server that forks a Baby process group's children imports, before its first fork."""

from ftjobs.worker.process import warm_start

warm_start.preload(["ftjobs.worker.adapter.baby"])
