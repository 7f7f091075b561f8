"""Where spans go: a queue, and behind it the store, OTLP or a file of events."""
