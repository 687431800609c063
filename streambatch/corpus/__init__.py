"""Indexes of shards, and the numbered examples that joins and filters leave."""
