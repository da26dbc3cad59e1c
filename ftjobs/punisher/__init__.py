"""The punisher: a schedule (when) x a target (who) x a fault (what)."""
