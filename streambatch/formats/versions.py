"""The versions of what users store. Every earlier one stays readable. Loader states have theirs in plan/schedule.py."""

SHARD_VERSION = 2
INDEX_VERSION = 2
