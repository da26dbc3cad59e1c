#!/usr/bin/env python3
"""The same as `ftjobs punish`."""

from ftjobs.cli import main, punish

if __name__ == "__main__":
    main(punish.punish)
