"""The /evals pages and their JSON."""
