"""Keep torchft training alive, break it on purpose, and see what each failure cost.

The public Python surface is `ftjobs.api` and `ftjobs.components`. Every other module is private.
"""

__version__ = "0.2.0"
