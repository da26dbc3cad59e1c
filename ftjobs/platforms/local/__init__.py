"""One machine, where a job is a few processes."""

from ftjobs.platforms.interface import Platform

PLATFORM = Platform(__name__)
