"""The child process in which an engine or the oracle runs, and answers pytest's calls."""
