"""Outputs and probes of a model into HDF5, and their drift from the baseline."""
