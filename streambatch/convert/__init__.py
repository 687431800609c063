"""Writes indexed shards: from Python dicts, or from a corpus in another format."""
