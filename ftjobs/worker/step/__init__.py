"""What ftjobs does in a step of training. `order.py` shows all of it."""
