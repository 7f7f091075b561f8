"""What the chats of a period used and cost, in groups and over time."""
