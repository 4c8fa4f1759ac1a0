"""A first configuration for a run, from a look at its files."""
