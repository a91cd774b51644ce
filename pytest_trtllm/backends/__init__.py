"""One module or folder per engine. No other package imports torch or an engine."""
