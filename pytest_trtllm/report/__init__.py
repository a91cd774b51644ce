"""Results as a terminal table, JUnit properties and JSON."""
