"""The callable models that `tilery.compile` returns."""
