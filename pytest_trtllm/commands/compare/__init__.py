"""The `compare` command, which says what changed between stored runs."""
