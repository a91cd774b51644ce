"""Scored tasks: public benchmarks and users' own, where each output gets a score.

Start with `scored.py`, which has what they all share. `gates/paired.py` judges their scores.
"""
