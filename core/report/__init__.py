"""From finished artifacts to findings, a verdict and the files that show them."""
