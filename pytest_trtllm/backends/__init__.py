"""One module or folder per engine. Only these import torch or an engine."""
