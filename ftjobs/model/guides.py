"""The page to which the errors for a wrong script point."""

PORTING = "docs/from-torchrun.md"
