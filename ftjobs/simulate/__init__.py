"""Predicts goodput by running the real policy on a virtual clock."""
