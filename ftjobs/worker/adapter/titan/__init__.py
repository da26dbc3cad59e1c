"""Makes torchtitan heal and resume rightly, with no edit to its checkout."""
