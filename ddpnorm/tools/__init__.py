"""Functions that walk a whole model."""
