"""Deployment definitions and example configurations, shipped with the package."""
