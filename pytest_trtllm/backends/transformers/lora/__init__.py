"""LoRA adapters: fitting their tensors to a model, and serving them in the embedded engine."""
