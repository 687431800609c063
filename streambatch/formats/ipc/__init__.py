"""Arrow's own file format, in which Hugging Face `datasets` saves to disk."""
