"""What ftjobs attaches to each torchft Manager that the script makes. `install` lists the hooks."""
