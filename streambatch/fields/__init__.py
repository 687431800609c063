"""Fields: from stored bytes to a length, and to an array or value."""
