"""`pytest-trtllm bisect`: which features a regression needs, and a script that shows it."""
