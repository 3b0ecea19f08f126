"""Script to IR. The syntax tree is interpreted; no text is ever run as Python."""
