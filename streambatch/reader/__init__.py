"""A worker's loop: from planned batches to filled ones."""
