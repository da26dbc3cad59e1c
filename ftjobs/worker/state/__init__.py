"""The state that a script registers, and its users: heals, saves and fingerprints."""
