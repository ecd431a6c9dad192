"""What this package raises. A message names the file, the cause and the fix."""


class InputError(ValueError):
    """Input or options that cannot be used as they are."""


class SceneError(InputError):
    """One scene cannot be used. Others still can."""

    def __init__(self, scene: str, cause: str) -> None:
        super().__init__(scene, cause)
        self.scene = scene
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.scene} {self.cause}"
