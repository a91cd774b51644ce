"""Servers with an OpenAI-style API: trtllm-serve, vLLM, SGLang, llama.cpp and others."""
