"""The releases of torch and torchft that ftjobs' tests have run on."""

from collections.abc import Iterable, Iterator
from importlib.metadata import distributions

from ftjobs.model.findings import Finding, note

# `make test-torch-versions` runs the first and the last of torch's, and CI all the others.
TESTED = {
    "torch": ("2.11", "2.13", "2.14"),
    "torchft": ("0.2.0",),
    "torchft-nightly": ("2026.10.26",),
}


def installed() -> set[str]:
    """As `name==version`."""
    return {f"{name}=={found.version}" for name in TESTED for found in distributions(name=name)}


def untested(releases: Iterable[str]) -> Iterator[Finding]:
    for name, _, version in (each.partition("==") for each in sorted(releases)):
        if not any(f"{version}.".startswith(f"{tested}.") for tested in TESTED[name]):
            yield note(f"{name} {version} is untested; ftjobs has run on {', '.join(TESTED[name])}")
