"""The index: what each shard holds and where, built once and kept beside the shards or in the cache."""
