"""Queries. None of them changes the store."""
