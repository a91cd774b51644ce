"""The checks of a checkpoint's files, which come before any engine loads."""
