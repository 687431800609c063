"""Examples that come one after another, with no index."""
