"""Two entry points under their first names. The code is in `ftjobs.platforms`."""
