"""`otel-agent serve`, which joins the core pages and the features' pages in one application."""
