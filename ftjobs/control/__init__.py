"""Every decision about a run, as pure functions of its history. Nothing here does I/O."""
