"""Reports and findings, as plain data for the terminal and the pages alike."""
