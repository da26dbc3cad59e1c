"""What every benchmark's command line has: the cases to run."""

import argparse
from collections.abc import Collection


def parse_with_cases(parser: argparse.ArgumentParser, cases: Collection[str]) -> argparse.Namespace:
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(cases)}")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"no such case: {unknown.pop()}")
    options.cases = options.cases or list(cases)
    return options
