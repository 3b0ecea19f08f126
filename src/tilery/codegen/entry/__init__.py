"""The native code between a caller and a compiled function.

`functions` and `checks` generate the code of each entry. `support`, `messages`, `polling` and
`fast_call` are the code that all models share.
"""
