"""The converters of the standard domain. The registry imports every module here.

An operator that has an ONNX function body gets a converter only if that is faster, or is correct on
extreme values where the body is not.
"""
