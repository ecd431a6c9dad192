"""Repeating --labels."""

from pathlib import Path

import numpy as np
import pytest
import shapely
from affine import Affine
from click.testing import CliRunner

import countgeo
from countgeo.cli.main import cli
from countgeo.errors import InputError
from countgeo.inputs.options import Inputs
from countgeo.training.dataset import open_labelled_sets
from tests.support import TRANSFORM, discs, read_layer, write_dots, write_fields, write_raster

PLANTS = np.mgrid[12:576:24, 12:192:24].reshape(2, -1).T + 0.5
PLOTS = [shapely.box(left, 0, left + 144, 192) for left in range(0, 576, 144)]
PER_PLOT = 48


def plants(*plots):
    return PLANTS[np.isin(PLANTS[:, 0] // 144, plots)]


def regions(name, *plots):
    return write_fields(name, [PLOTS[at] for at in plots])


def csv(name, text):
    Path(name).write_text(text)
    return name


def load(labels, images="a.tif", **options):
    return Inputs(**options).open_labelled(images, labels)


def same(dots, expected):
    return sorted(dots.round(1).tolist()) == sorted(expected.round(1).tolist())


@pytest.fixture(autouse=True)
def trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster("a.tif", discs(192, 576, PLANTS))
    write_raster("b.tif", discs(192, 576, PLANTS), TRANSFORM @ Affine.translation(0, 200))
    write_dots("first.gpkg", plants(0, 1))


def test_halves_that_are_refused_alone_are_complete_together():
    write_dots("second.geojson", plants(2, 3))
    for options in ({}, {"regions": regions("plots.gpkg", 0, 1, 2, 3)}, {"fields": "plots.gpkg"}):
        with pytest.raises(InputError, match="no labels"):
            load("first.gpkg", **options)
        [area] = load(["first.gpkg", "second.geojson"], **options)
        assert same(area.dots, PLANTS)
        assert area.region.area == pytest.approx(576 * 192)


def test_what_no_source_labels_is_still_questioned():
    labels = [write_dots("one.gpkg", plants(0)), write_dots("two.gpkg", plants(1))]
    with pytest.raises(InputError, match=r"of a\.tif has no labels"):
        load(labels)
    with pytest.raises(InputError, match="2 of the 4 regions"):
        load(labels, regions=regions("plots.gpkg", 0, 1, 2, 3))
    with pytest.raises(InputError, match="1 of the 2 images have no labels"):
        load(labels, ["a.tif", "b.tif"])
    [area] = load(labels, unlabelled="unknown")
    assert same(area.dots, plants(0, 1))
    assert area.region.bounds[2] < 300


def test_sources_may_label_other_images_in_other_formats():
    Path("yolo").mkdir()
    csv("yolo/b.txt", "\n".join(f"0 {col / 576} {row / 192} 0.02 0.06" for col, row in PLANTS))
    a, b = load([write_dots("all.gpkg", PLANTS), "yolo"], ["a.tif", "b.tif"])
    assert (a.count, b.count, a.size_px) == (len(PLANTS), len(PLANTS), None)
    assert b.size_px == pytest.approx(11.52)
    # Regions that are one source's own say nothing about the other's images.
    own = [regions("dotted.gpkg", 0, 1), "none"]
    a, b = load(["first.gpkg", "yolo"], ["a.tif", "b.tif"], regions=own)
    assert (a.region.area, b.region.area) == pytest.approx((288 * 192, 576 * 192))
    with pytest.raises(InputError, match=r"No label in yolo lies in dotted\.gpkg\. Give one"):
        load(["first.gpkg", "yolo"], ["a.tif", "b.tif"], regions="dotted.gpkg")


@pytest.mark.parametrize("given", [None, "plots.gpkg", ["dotted.gpkg", "redone.gpkg"]])
def test_a_plot_that_is_dotted_again_replaces_the_first_dots(given, caplog):
    regions("plots.gpkg", 0, 1, 2, 3), regions("dotted.gpkg", 0, 1), regions("redone.gpkg", 1, 2)
    write_dots("wrong.gpkg", np.vstack([plants(0, 1), [216, 96]]))
    write_dots("again.gpkg", plants(1, 2) + 2)
    [area] = load(["wrong.gpkg", "again.gpkg"], regions=given, unlabelled="unknown")
    assert same(area.dots, np.vstack([plants(0), plants(1, 2) + 2]))
    assert "49 of the 97 labels in wrong.gpkg give way" in caplog.text


def test_missed_objects_add_to_the_first_dots():
    missed = np.arange(len(PLANTS)) % 7 == 0
    write_dots("most.gpkg", PLANTS[~missed])
    write_dots("missed.gpkg", np.vstack([PLANTS[missed], PLANTS[1]]))
    [area] = load(["most.gpkg", "missed.gpkg"])
    assert same(area.dots, PLANTS)


def test_a_region_without_dots_does_not_erase_another_sources():
    write_dots("second.gpkg", plants(2))
    both = [regions("dotted.gpkg", 0, 1), regions("wide.gpkg", 1, 2)]
    for unlabelled in (None, "empty"):
        [area] = load(["first.gpkg", "second.gpkg"], regions=both, unlabelled=unlabelled)
        assert same(area.dots, plants(0, 1, 2))


def test_corrected_points_add_to_the_first_dots(disc_model):
    countgeo.infer("a.tif", model=disc_model, fields=regions("plots.gpkg", 0, 1, 2, 3))
    found = read_layer("counts.gpkg", "counts").point_count
    labels = ["first.gpkg", "counts.gpkg"]
    own = [regions("dotted.gpkg", 0, 1), regions("checked.gpkg", 3)]
    for given in (own, regions("both.gpkg", 0, 1, 3)):
        [area] = load(labels, regions=given)
        assert same(area.within(PLOTS[0] | PLOTS[1]).dots, plants(0, 1))
        assert (area.count, area.region.area) == pytest.approx((96 + found[3], 3 * 144 * 192))
    [area] = load(labels, regions=["dotted.gpkg", regions("again.gpkg", 1)])
    assert area.count == PER_PLOT + found[1]
    assert not same(area.dots, plants(0, 1))
    assert load(labels)[0].count == found.sum()
    for given in ("dotted.gpkg", "checked.gpkg", own[::-1]):
        with pytest.raises(InputError, match="Give one --regions for each --labels"):
            load(labels, regions=given)

    scored = countgeo.evaluate("a.tif", labels, regions=own, model=disc_model, report="r.html")
    assert scored.objects == 96 + found[3]
    with pytest.raises(InputError, match=r"first\.gpkg"):
        countgeo.refine("a.tif", labels[::-1], "first.gpkg", model=disc_model, overwrite=True)


def test_a_later_count_wins_unless_it_is_blank():
    first = csv("first.csv", "image,count\na.tif,5\nb.tif,6")
    second = csv("second.csv", "image,count\na.tif,7\nb.tif,")
    assert [area.total for area in load([first, second], ["a.tif", "b.tif"])] == [7, 6]
    with pytest.raises(InputError, match="mix counts with dots"):
        load([first, "first.gpkg"])


def test_a_class_is_needed_in_some_source_and_none_is_dropped_whole():
    cars = csv("cars.csv", "col,row,class\n10,10,car\n90,10,bus")
    vans = csv("vans.csv", "col,row,class\n300,100,van")
    assert load([cars, vans], classes=["car", "van"], unlabelled="empty")[0].count == 2
    with pytest.raises(InputError, match=r"No label in first\.gpkg has the class 'car'"):
        load([cars, "first.gpkg"], classes="car")


def test_validation_images_may_have_one_of_the_sources():
    write_dots("on-b.gpkg", PLANTS + np.array([0, 200]))
    labels = [write_dots("all.gpkg", PLANTS), "on-b.gpkg"]
    [a], [b] = open_labelled_sets(Inputs(), "a.tif", labels, "b.tif", None)
    assert a.count == b.count == len(PLANTS)
    inputs = Inputs(regions=[regions("0.gpkg", 0), regions("3.gpkg", 3)], labels_crs=[None, None])
    [a], [b] = open_labelled_sets(inputs, "a.tif", ["first.gpkg", "all.gpkg"], "b.tif", "on-b.gpkg")
    assert (a.count, b.count) == (2 * PER_PLOT, len(PLANTS))


def test_regions_go_with_all_the_labels_or_one_with_each():
    three = [regions(f"{at}.gpkg", at) for at in range(3)]
    assert load(write_dots("all.gpkg", PLANTS), regions=three)[0].count == 3 * PER_PLOT
    with pytest.raises(InputError, match="There are 3 --regions for 2 --labels"):
        load(["first.gpkg", "all.gpkg"], regions=three)


def test_the_command_line_and_a_config_file_repeat_labels():
    write_dots("second.gpkg", plants(3)), regions("a.gpkg", 0, 1), regions("b.gpkg", 3)
    csv("job.toml", "labels = ['first.gpkg', 'second.gpkg']\nregions = ['a.gpkg', 'b.gpkg']")
    line = "--labels first.gpkg --regions a.gpkg --labels second.gpkg --regions b.gpkg"
    for arguments in (line, "--config job.toml"):
        result = CliRunner().invoke(cli, ["inspect", "a.tif", *arguments.split()])
        assert "144 objects, as dots" in result.output
