"""From a configuration to what is run: TorchX AppDefs, and the workers' command."""
