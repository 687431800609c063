"""Text files that are joined to a source. Each set of them becomes Parquet shards in the cache."""
