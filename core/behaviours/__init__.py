"""What a run is teaching, in the model's own words, and whether its text has gone bad."""
