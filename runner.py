#!/usr/bin/env python3
"""The same as `ftjobs run`."""

from ftjobs.cli import main, running

if __name__ == "__main__":
    main(running.run)
