"""One module for each writer whose records need reshaping. `formats.py` lists them all."""
