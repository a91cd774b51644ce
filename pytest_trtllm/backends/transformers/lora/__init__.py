"""LoRA: PEFT for the engine, and plain arithmetic for the oracle."""
