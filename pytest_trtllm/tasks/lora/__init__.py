"""The `lora` suite, which tests adapters in one batch, in turn, and beyond the engine's slots.

`suite` turns the settings into tasks, `variants` has those tasks, and `sources` their adapters.
"""
