"""Shards: the examples in a file, and where each of their values lies."""
