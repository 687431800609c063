"""Every decision about batches, taken on integer tables. Pure NumPy: no torch and no I/O."""
