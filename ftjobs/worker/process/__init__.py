"""The fork server, the start of a script, and its logs. Nothing here imports torch at the top."""
