"""TorchX schedulers, and the little more that a runner needs from each."""
