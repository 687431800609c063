"""Where shards are, and the bytes in them: locations, byte ranges, tar and Parquet."""
