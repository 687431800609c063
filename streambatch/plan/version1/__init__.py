"""The planning of release 0.1.0, as far as it takes to finish a pass that one of its states is in.

It is frozen: `tests/release` fails if it, or what it shares with today's planner, gives other batches.
"""
