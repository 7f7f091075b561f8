"""Scenarios: reading them, running them and judging what they did."""
