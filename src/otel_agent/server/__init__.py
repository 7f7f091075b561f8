"""`otel-agent serve`, which puts the core pages and those of the features into one application."""
