import countgeo
from tests.support import write_dots
from tests.workflows.inputs.test_remote import environment, folder, https  # noqa: F401
from tests.workflows.range_server import TOKEN


def test_a_signed_scene_is_shown_and_its_token_is_not(https, tmp_path, lively_model):  # noqa: F811
    url = f"{https}/signed.tif?{TOKEN}"
    counts = countgeo.infer(url, tmp_path / "counts.gpkg", model=lively_model).out
    assert list(countgeo.report(counts, tmp_path / "a.html").scenes_not_shown) == [
        f"{https}/signed.tif"
    ]
    assert not countgeo.report(counts, tmp_path / "b.html", scenes=url).scenes_not_shown
    labels = write_dots(tmp_path / "signed.geojson", [[20, 20]])
    countgeo.evaluate(
        url, labels, model=lively_model, unlabelled="empty", report=tmp_path / "c.html"
    )
    for name in ("a.html", "b.html", "c.html"):
        text = (tmp_path / name).read_text()
        assert "signed.tif" in text
        assert "s3cr3t" not in text
        assert ("data:image/webp" in text) == (name != "a.html")
