"""The dispatcher, stage fusion, and the tensor passes that no target owns."""
