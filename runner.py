#!/usr/bin/env python3
"""The same as `ftjobs run`."""

from ftjobs.cli import main, run

if __name__ == "__main__":
    main(run.run)
