"""The CPU schedule of a user's function that has none."""
