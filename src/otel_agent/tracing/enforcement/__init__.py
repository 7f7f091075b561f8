"""Holding a running program to its limits."""
