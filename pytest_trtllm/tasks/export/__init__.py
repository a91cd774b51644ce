"""The `export` suite, which compares a quantised checkpoint with its original."""
