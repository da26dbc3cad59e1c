"""The pages to which error messages point."""

PORTING = '"From a torchrun script" (docs/from-torchrun.md)'
