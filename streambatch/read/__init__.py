"""From planned batches to filled ones."""
