import pytest

import countgeo
from tests.workflows import rig


@pytest.fixture
def processes():
    with rig.Processes() as started:
        yield started


@pytest.fixture
def job(tmp_path, lively_model, monkeypatch):
    """Work in a folder that holds `scenes`, `fields.gpkg`, a model and `job.toml`."""
    monkeypatch.chdir(rig.lay_out_job(tmp_path / "job", lively_model))
    return tmp_path / "job"


@pytest.fixture(scope="session")
def calm(tmp_path_factory, lively_model):
    """The result of that job when nothing disturbs it."""
    folder = rig.lay_out_job(tmp_path_factory.mktemp("calm"), lively_model)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        out = folder / "counts.gpkg"
        return countgeo.infer("scenes", out, fields="fields.gpkg", tile_size=rig.TILE_PX)
