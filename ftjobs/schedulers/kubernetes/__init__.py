"""A live run's ReplicaSet, and clients and images of other releases, use these names."""
