import base64
import gzip
import re
import shutil

import geopandas as gpd
import numpy as np
import pytest
import shapely
from click.testing import CliRunner
from playwright.sync_api import expect

import countgeo
from countgeo.cli.main import cli
from countgeo.reporting.doubts import most_doubtful
from countgeo.reporting.results import Results
from tests.support import CRS, discs, read_layer, scatter, write_fields, write_raster
from tests.workflows.reporting.pages import decoded

PHOTO = "https://example.org/photo?id=7"
HOSTILE = "</script><img src=x onerror=alert(1)> {{ 7 * 7 }} 'é\""
NAMES = ["plot 10", "plot 9", HOSTILE, "away"]
FIELDS = shapely.box([4, 100, 4, 300], [4, 4, 100, 4], [96, 230, 96, 330], [96, 96, 188, 96])
"""The second hangs over the scene's edge, and the last is beyond it."""
YELLOW, GREY = [253, 231, 37], [196, 201, 198]


@pytest.fixture(scope="module")
def counted(tmp_path_factory, disc_model):
    """Two flights with one file name. Only the later one has many objects."""
    folder = tmp_path_factory.mktemp("trial")
    for seed, (date, share) in enumerate([("1-may", 0.15), ("2-june", 0.9)]):
        (folder / date).mkdir()
        dots = scatter(192, 192, share=share, seed=seed)
        write_raster(folder / date / "ortho.tif", discs(192, 192, dots))
    photos = [PHOTO] * 4
    columns = {"name": NAMES, "photo": photos, HOSTILE: [2**60 + 1] * 4, "scene": ["mine"] * 4}
    fields = write_fields(folder / "fields.gpkg", FIELDS, **columns)
    options = {"fields": fields, "id_column": "name", "inset": 4, "group_by": r"\d-(may|june)"}
    countgeo.infer(folder / "*/*.tif", folder / "counts.gpkg", model=disc_model, **options)
    countgeo.report(folder / "counts.gpkg")
    return folder


@pytest.fixture
def counts(counted, tmp_path):
    """A copy that may be edited. Its scenes are still where they were."""
    return shutil.copy(counted / "counts.gpkg", tmp_path / "counts.gpkg")


def column(page, name):
    at = page.locator("#rows th").all_text_contents().index(name)
    return page.locator(f"#rows td:nth-child({at + 1})").all_text_contents()


def assert_middle_is(page, colour):
    read = """(colour) => {
        const map = document.getElementById("map");
        const { data } = map.getContext("2d").getImageData(map.width / 2, map.height / 2, 1, 1);
        return colour.every((value, at) => value === data[at]);
    }"""
    page.evaluate("() => new Promise(requestAnimationFrame)")
    assert page.evaluate(read, colour)


def pictures(path):
    return re.findall(r'href="(data:image/webp[^"]+)"', path.read_text())


def assert_points_lie_on_discs(page):
    """In every chip that has any. Returns how many points each chip counts."""
    counted = []
    for chip in page.locator(".chip").all():
        picture = decoded(chip.locator("image").get_attribute("href"))
        path = chip.locator(".point .halo").get_attribute("d")
        xy = np.array(re.findall(r"M(\d+) (\d+)", path), int).reshape(-1, 2)
        col, row = (xy * len(picture) // 1001).T
        assert (picture[row, col, 1] > picture[row, col, 0]).sum() >= 0.8 * len(xy)
        counted.append(len(xy))
    assert sum(counted)
    return counted


def test_the_table_sorts_and_filters(counted, show):
    page, rows = show(counted / "counts.html"), read_layer(counted / "counts.gpkg", "counts")
    rising = [f"{count:.1f}" for count in rows["count"].dropna().round(1).sort_values()]
    for expected in (rising[::-1], rising):
        page.get_by_role("button", name=re.compile(r"^count\W*$")).click()
        assert column(page, "count") == [*expected, *"\N{EN DASH}" * 2]
    page.get_by_role("button", name="field_id").click()
    page.fill("#search", "PLOT june")
    assert column(page, "field_id") == ["plot 9", "plot 10"]
    page.check("#flagged")
    assert "plot 9" in column(page, "field_id")
    assert all(column(page, "flag"))


def test_the_map_and_the_table_lead_to_each_other(counted, show):
    page = show(counted / "counts.html")
    page.get_by_role("button", name=re.compile(r"^count\W*$")).click()
    name, group = column(page, "field_id")[0], column(page, "group")[0]
    page.select_option("#group", "may")
    page.locator("#rows td").first.click()
    assert_middle_is(page, YELLOW)
    assert page.input_value("#group") == group == "june"
    page.hover("#map")
    expect(page.locator("#tip")).to_contain_text(name)
    page.locator("#rows tr").last.click()
    assert_middle_is(page, GREY)
    page.select_option("#group", "may")
    page.click("#map")
    assert page.locator(".chosen td").all_text_contents()[:2] == ["away", "may"]


def test_each_chip_has_its_own_date_and_points(counted, show):
    page, rows = show(counted / "counts.html"), read_layer(counted / "counts.gpkg", "counts")
    shown = [int(chip.get_attribute("data-row")) for chip in page.locator(".chip").all()]
    assert sorted(shown) == rows["count"].dropna().index.tolist()
    assert assert_points_lie_on_discs(page) == rows.point_count[shown].tolist()
    assert rows.flag[shown[0]] in page.locator(".chip .flag").first.text_content()
    page.locator(".picture").first.click()
    expect(page.locator("dialog image")).to_be_visible()


def test_an_added_point_is_shown_on_its_own_date_alone(counts):
    place = read_layer(counts, "counts").geometry[0].centroid
    added = gpd.GeoDataFrame({"group": ["may"]}, geometry=[place], crs=CRS)
    added.to_file(counts, layer="points", mode="a")
    results = Results.read(counts)
    found = {
        results.row(row)["group"]: len(results.points_in(place.buffer(1e-3), row, 9))
        for row in range(len(results))
    }
    assert found == {"may": 1, "june": 0}


def test_a_users_text_stays_as_it_is(counted, show):
    page = show(counted / "counts.html")
    assert HOSTILE in column(page, "field_id")
    assert HOSTILE in page.locator(".chip a").all_text_contents()
    assert column(page, HOSTILE)[0] == str(2**60 + 1)
    assert not page.locator("img").count()
    data = gzip.decompress(base64.b64decode(page.text_content("#data"))).decode()
    assert PHOTO in data


def test_moved_scenes_are_named_and_can_be_found_again(counted, tmp_path, request):
    moved = counted.rename(tmp_path / "moved")
    request.addfinalizer(lambda: moved.rename(counted))
    assert not countgeo.report(moved / "counts.gpkg", tmp_path / "whole.html").scenes_not_shown

    alone = shutil.copy(moved / "counts.gpkg", tmp_path / "counts.gpkg")
    result = countgeo.report(alone)
    assert len(result.scenes_not_shown) == 2
    assert "has moved" in result.out.read_text()
    assert not pictures(result.out)

    result = countgeo.report(alone, scenes=moved / "2-june", overwrite=True)
    assert list(result.scenes_not_shown) == [str(counted / "1-may/ortho.tif")]
    countgeo.report(alone, scenes=moved, overwrite=True)
    assert pictures(result.out) == pictures(moved / "counts.html") != []


@pytest.mark.parametrize("rows", [0, 2])
def test_scenes_whose_rows_or_paths_were_deleted_leave_blank_chips(counts, rows):
    scenes = read_layer(counts, "scenes").assign(relative_path=None, absolute_path=None)
    scenes[:rows].to_file(counts, layer="scenes")
    result = countgeo.report(counts)
    assert result.chips
    assert not pictures(result.out)


def test_another_image_of_the_same_name_is_not_shown(counted, counts, tmp_path):
    (tmp_path / "2-june").mkdir()
    other = write_raster(tmp_path / "2-june/ortho.tif", discs(64, 64, []))
    [cause] = countgeo.report(counts, scenes=other).scenes_not_shown.values()
    assert "another area" in cause


@pytest.mark.parametrize("points", [True, False])
def test_plain_images_with_no_fields(tmp_path, disc_model, show, points):
    for seed, side in enumerate([96, 1000 if points else 96]):  # The larger is shown in part.
        pixels = discs(96, side, scatter(96, side, seed=seed))
        write_raster(tmp_path / f"it's {seed}.png", pixels, None, None, "PNG")
    (tmp_path / "broken.png").write_text("not an image")
    out = tmp_path / "counts.gpkg"
    countgeo.infer(tmp_path, out, model=disc_model, resolution=0.5, points=points)
    page = show(countgeo.report(out).out)
    assert column(page, "scene") == sorted(map(str, tmp_path.glob("*.png")))
    assert "broken.png cannot be read" in page.text_content(".notice")
    assert page.locator(".chip image").count() == 2
    assert page.get_by_text("part of the scene").count() == points
    if points:
        assert_points_lie_on_discs(page)
    else:
        assert "unusual density" in page.text_content(".chip")


def test_ground_that_was_not_seen_is_not_shown_as_empty(counts, show):
    rows = read_layer(counts, "counts")
    rows.assign(count=np.nan, coverage=0.0, flag="not covered").to_file(counts, layer="counts")
    result = countgeo.report(counts)
    assert (result.chips, result.flagged) == (0, 0)
    totals = show(result.out).locator("#totals td").all_text_contents()
    assert totals[:5] == ["june", "\N{EN DASH}", "4", "0", "4"]


def test_a_common_flag_hides_no_rare_one(counts):
    rows = read_layer(counts, "counts").assign(count=1.0, gsp_count=range(8), point_count=0)
    rows.assign(flag=["rare", *["common"] * 6, None]).to_file(counts, layer="counts")
    assert [doubt.row for doubt in most_doubtful(Results.read(counts), 3)] == [6, 0, 5]


def test_many_fields_make_a_small_page(counts, show):
    rng, size = np.random.default_rng(0), 10_000
    centres = shapely.points(np.column_stack(np.divmod(np.arange(size), 200)) * 10.0 + 500_000)
    columns = {"field_id": range(size), "count": rng.gamma(4, 5, size), "coverage": 1.0}
    notes = [rng.bytes(100).hex() for _ in range(size)]
    shapes = shapely.buffer(centres, rng.uniform(3, 5, size), quad_segs=8)
    gpd.GeoDataFrame(columns | {"notes": notes}, geometry=shapes, crs=CRS).to_file(
        counts, layer="counts"
    )
    out = countgeo.report(counts, chips=0).out
    assert out.stat().st_size < 30 * size
    page = show(out)
    assert page.locator("*").count() < 1000
    assert "GeoPackage: notes" in page.text_content("main")
    page.get_by_role("button", name=re.compile(r"^count\W*$")).click()
    assert column(page, "count")[0] == f"{columns['count'].max():.1f}"
    page.click("#on")
    assert page.text_content("#shown") == "21 to 40 of 10,000"


def test_refusals_leave_files_alone(counted, counts, tmp_path):
    (tmp_path / "counts.html").write_text("precious")
    (tmp_path / "cut.gpkg").write_bytes(counts.read_bytes()[:5000])
    for arguments, message in [
        ([counts], "--overwrite"),
        ([counts, "--out", counts, "--overwrite"], "must end in .html"),
        ([counted / "fields.gpkg"], "not an output of countgeo"),
        ([tmp_path / "cut.gpkg"], "Check that it is whole"),
        ([tmp_path / "none.gpkg"], "not a local file"),
        ([counts, "--chips", "1000"], "from 0 to 200"),
    ]:
        result = CliRunner().invoke(cli, ["report", *map(str, arguments)])
        assert (result.exit_code, message in result.stderr) == (2, True)
    assert (tmp_path / "counts.html").read_text() == "precious"
