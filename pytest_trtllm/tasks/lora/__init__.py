"""The lora suite: adapters in one batch, in turn, and beyond the room for them."""
