"""Run directories and the append-only history in them."""
