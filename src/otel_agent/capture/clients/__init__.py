"""Hooks into HTTP clients. Each one hands a model's traffic to `exchange`."""
