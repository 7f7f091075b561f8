"""Sessions as exported files, and as recordings to replay."""
