"""Checks to make before hours are spent in a queue."""
