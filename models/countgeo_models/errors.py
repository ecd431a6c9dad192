"""What this package raises."""


class ModelError(ValueError):
    """A model file, architecture or device that cannot be used. The message gives the fix."""
