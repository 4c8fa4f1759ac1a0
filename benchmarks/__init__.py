"""Speed and memory, as ratios. `make bench` runs each bench_*.py, and `make bench ONLY=covariance` one."""
