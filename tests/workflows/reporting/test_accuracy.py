import re

import numpy as np
import pytest
import shapely
from click.testing import CliRunner

import countgeo
from countgeo.cli.main import cli
from countgeo_models.network.architecture import Architecture
from tests.support import (
    discs,
    elsewhere,
    random_model,
    save_model,
    scatter,
    write_dots,
    write_fields,
    write_raster,
)
from tests.workflows.reporting.pages import decoded


@pytest.fixture
def images(tmp_path):
    """Four images. Each has an object with no label, and a label with no object."""
    folder = tmp_path / "images"
    folder.mkdir()
    for seed in range(4):
        dots = scatter(128, 128, share=0.7, seed=seed)
        write_raster(folder / f"a&b{seed}.tif", discs(128, 128, dots[1:]), elsewhere(seed))
        write_dots(folder / f"a&b{seed}.geojson", dots[:-1], elsewhere(seed))
    return folder


def test_hits_and_misses_add_up_to_the_scores(images, tmp_path, disc_model, show):
    halves = write_fields(tmp_path / "f.gpkg", shapely.box([0, 62], 0, [62, 128], 128))
    out = tmp_path / "r.html"
    accuracy = countgeo.evaluate(images, model=disc_model, fields=halves, radius="2m", report=out)
    page = show(out)
    hit, false, missed = (
        sum(
            path.get_attribute("d").count("M")
            for path in page.locator(f".picture .{kind} .halo").all()
        )
        for kind in ("hit", "false", "missed")
    )
    assert min(hit, false, missed) > 0
    assert hit / (hit + false) == pytest.approx(accuracy.points.precision)
    assert hit / (hit + missed) == pytest.approx(accuracy.points.recall)
    assert f"{accuracy.points.f:.3f}" in page.text_content(".tiles")
    assert page.locator("image.activation").count() == page.locator("image.split").count() == 2
    assert (
        page.evaluate("[...document.images].map((chart) => chart.naturalWidth > 0)") == [True] * 2
    )


def test_the_activation_map_lies_on_the_objects(tmp_path, disc_model, show):
    dots = np.array([[100.0, 30.0]])
    image = write_raster(tmp_path / "a.tif", discs(96, 128, dots))
    write_dots(tmp_path / "a.geojson", dots)
    countgeo.evaluate(image, model=disc_model, report=tmp_path / "r.html")
    page = show(tmp_path / "r.html")
    picture = decoded(page.get_attribute("image.activation", "href")).astype(int)
    brightness = picture[..., :3].sum(axis=2) * (picture[..., 3] > 0)
    brightest = np.argwhere(brightness == brightness.max()).mean(axis=0)[::-1]
    hit = re.findall(r"\d+", page.get_attribute(".picture .hit .halo", "d"))[:2]
    assert brightest == pytest.approx(np.array(hit, int) * len(picture) / 1000, abs=10)


@pytest.mark.parametrize(("lacking", "shown"), [("gsp", "split"), ("pet", "activation")])
def test_a_model_with_one_head_and_labels_that_are_counts(images, tmp_path, show, lacking, shown):
    model = save_model(tmp_path / "m.safetensors", random_model(Architecture(**{lacking: None})))
    (tmp_path / "counts.csv").write_text("image,count\na&b0.tif,17\n")
    labels, out = tmp_path / "counts.csv", tmp_path / "r.html"
    countgeo.evaluate(images / "a&b0.tif", labels, model=model, report=out)
    page = show(out)
    assert re.search(r"a&b0\.tif.* counted, 17 true", page.text_content(".example h3"))
    assert page.locator("image[class]").get_attribute("class") == shown
    assert not page.locator(".hit").count()


def test_training_writes_a_report_and_spares_an_existing_one(images, tmp_path, show):
    model, out = tmp_path / "m.safetensors", tmp_path / "r.html"
    command = ["train", str(images), "--steps", "3", "--out", str(model), "--report", str(out)]
    out.write_text("precious")
    assert "would be lost" in CliRunner().invoke(cli, command).stderr
    assert (out.read_text(), model.exists()) == ("precious", False)
    printed = CliRunner().invoke(cli, [*command, "--overwrite"]).stdout
    page = show(out)
    errors = page.locator("#errors td").all_text_contents()[:3]
    assert errors in [line.split()[:3] for line in printed.splitlines()]
    assert page.locator("#curve").is_visible()
