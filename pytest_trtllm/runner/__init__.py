"""Runs a check from its plan to its verdict. Start at `Checker.check` in checker.py.

- Planning: `cases` turns config rows into tests, and `planning` fits each task to its model.
- Recording: `reference_lookup` finds a reference, and `recorder` records one that is missing.
- Checking: `checkpoint` tests the files, and `flow` has the task measure and judge the engine.
- Accepting: `acceptance` stores a run as a baseline, and `baselines` names and finds baselines.
"""
