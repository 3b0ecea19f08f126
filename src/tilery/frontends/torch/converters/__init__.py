"""The converters of ATen's operators, by family. The registry imports every module here."""
