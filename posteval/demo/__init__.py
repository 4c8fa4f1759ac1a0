"""A tiny real training run, for a first try and for the tests."""
