"""Addresses, and the gRPC calls to a runner and to a lighthouse."""
