"""The audit on planted faults and on healthy engines. benchmarks/README.md has the commands."""
