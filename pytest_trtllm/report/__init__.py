"""Renders a run's results as a terminal table, JUnit properties, JSON, HTML and Markdown."""
