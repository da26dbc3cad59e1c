"""Starts, watches and stops the processes of one attempt on this node."""
