"""Signatures, tensor matching, loading and calling. A deployed model imports this and `base`."""
