"""Frozen values and protocols. Imports only the standard library."""
