"""Tasks for the drift gate: one driver, and the plans that it follows."""
