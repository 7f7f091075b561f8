"""What `otel-agent demo` records: a scripted agent, and a made-up week around it."""
