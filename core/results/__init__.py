"""What a run's results are and how they compare: declarations, statistics and `Run`. It imports no step."""
