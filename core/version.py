"""The release. It has a module of its own so that the core need not import the package's top."""

__version__ = "0.1.0"
