"""Corpora as they lie: readers list their examples, and links lead to the values in other files."""
