"""The dataset, the loader and their options."""
