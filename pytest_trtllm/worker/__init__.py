"""The child process, which serves one backend over a channel."""
