"""The operator library: one definition per operator, grouped by family.

The registry imports every module here. Names and attributes are Relax's wherever it has one.
"""
