"""The backend for TensorRT-LLM 1.0 to 1.3. docs/tensorrt-llm.md says what has run on what."""
