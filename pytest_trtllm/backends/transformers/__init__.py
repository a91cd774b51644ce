"""The embedded engine, and the oracle's arithmetic."""
