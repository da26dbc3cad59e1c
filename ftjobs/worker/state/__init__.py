"""The state that a script registers with torchft, and its users: heals and fingerprints."""
