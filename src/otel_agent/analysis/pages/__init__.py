"""The data that only the pages need."""
