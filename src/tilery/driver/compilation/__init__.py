"""From a source to an artifact, through the cache."""
