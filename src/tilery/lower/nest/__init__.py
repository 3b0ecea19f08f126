"""Loop nests, their analysis, and the transformations that all targets share."""
