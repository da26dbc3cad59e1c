"""Keep torchft training alive, break it on purpose, and see what each failure cost.

The public Python surface is `ftjobs.api`, `ftjobs.loop` and `ftjobs.components`. Every other
module is private.
"""

__version__ = "0.3.0.dev0"
# Raise it for any change to what a run's processes say to each other that an older one would
# misread. See model/protocol.py.
PROTOCOL = 4
