"""What has been spent under each set of limits."""
