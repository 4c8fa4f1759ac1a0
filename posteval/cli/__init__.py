"""The `posteval` command."""
