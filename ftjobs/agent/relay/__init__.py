"""Stands between a group's manager and the lighthouse. docs/architecture.md has its rules."""
