"""The files that RETURNN reads."""
