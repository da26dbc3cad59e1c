"""What a run is, what can happen to it, and what its processes say to each other."""
