"""The part of `tilery check` that distinguishes rounding flips from wrong results."""
