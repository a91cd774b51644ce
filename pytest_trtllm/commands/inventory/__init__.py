"""`pytest-trtllm references`: what is stored, what an accept would change, and what may go."""
