"""Trials by fire: ``python -m tests.torture [name ...]``.

Each module's ``run(folder, scale, seed)`` yields rows of figures; a scale of 1 is the full size.
"""
