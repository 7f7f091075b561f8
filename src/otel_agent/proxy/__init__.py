"""A recording proxy between any client and its provider."""
