"""The `streambatch` command."""
