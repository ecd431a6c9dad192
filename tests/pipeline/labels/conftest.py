import pytest

from tests.pipeline.labels.support import scene_at


@pytest.fixture
def scene(tmp_path):
    return scene_at(tmp_path / "a.tif")


@pytest.fixture
def pair(tmp_path, scene):
    """Two scenes side by side."""
    return [scene, scene_at(tmp_path / "b.tif", 200)]
