"""What the tests share: a scripted provider, a view of the store, and real processes."""
