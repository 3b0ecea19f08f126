"""From a source to a callable model. Nothing here imports the compiler before a cache miss."""
