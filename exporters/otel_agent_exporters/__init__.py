"""otel-agent's span exporters. Each has its own module, so that one loads no other."""
