"""Results as a terminal table, JUnit properties, JSON, a page and a summary."""
