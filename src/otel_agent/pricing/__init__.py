"""Who served a call, and what it cost."""
