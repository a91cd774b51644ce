"""What the direction of drift shows in half types. docs/benchmarks.md has the commands."""
