"""The /evals pages, their JSON, and the OTLP receiver."""
