"""Streams: data read once, in order, with no index."""
