"""The drift gate: is the engine further from the oracle than a healthy run would be?"""
