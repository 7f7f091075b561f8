"""Hook into HTTP clients. Each hook hands a model's traffic to an `Exchange`."""
