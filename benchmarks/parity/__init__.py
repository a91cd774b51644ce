"""How often `parity` passes two healthy engines, and fails one with a fault."""
