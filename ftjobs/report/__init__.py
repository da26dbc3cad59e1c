"""Pure functions from a history to figures and a verdict, then to text, JSON and HTML."""
