"""The `bisect` command: which features a regression needs, and a script that reproduces it."""
