"""The I/O around `control`: the history file, the lease, the agents' streams and the scheduler."""
