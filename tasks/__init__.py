"""Thin Prefect tasks: references to work in, references to artifacts out."""
