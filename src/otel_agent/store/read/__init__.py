"""The queries that commands and pages use. None of them changes the store."""
