"""What the commands report, as plain data. The pages use it too."""
