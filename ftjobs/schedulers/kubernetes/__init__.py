"""Kubernetes with built-in objects only: no operator, and no custom resource."""
