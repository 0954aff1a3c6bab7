"""Read the outside world into Facts. Nothing here decides what they mean."""
