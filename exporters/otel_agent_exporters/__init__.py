"""otel-agent's span exporters. Each is in a module of its own, so that importing one loads no other."""
