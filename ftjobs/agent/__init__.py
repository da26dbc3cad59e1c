"""One agent per node: it runs the workers that the runner assigns, and reports on them."""
