"""Bytes only: local and remote files, retries, the cache and read-ahead."""
