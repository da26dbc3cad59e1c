"""The runner: `events -> state -> decide(state, now) -> decisions`, and the I/O around that."""
