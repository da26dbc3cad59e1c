"""What runs in the fork server and inside workers. Only this package imports torch."""
