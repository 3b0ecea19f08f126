"""The CPU backend: tile variants, kernel templates and threads."""
