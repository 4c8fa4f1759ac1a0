"""The Prefect tasks: references to work and to earlier results in, references to artifacts out."""
