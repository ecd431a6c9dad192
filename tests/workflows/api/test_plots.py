import sqlite3
from contextlib import closing

import numpy as np
import pytest
import shapely
from affine import Affine
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import countgeo
from countgeo.cli.main import cli
from countgeo_pipeline.geometry.crs import LON_LAT, reproject
from countgeo_pipeline.geometry.shapes import transform_xy
from countgeo_pipeline.plots.corners import Corners
from countgeo_pipeline.plots.trial import Layout
from tests.pipeline.labels.support import write_workbook
from tests.support import CRS, TRANSFORM, elsewhere, noise, read_layer, write_fields, write_raster

CORNERS = np.array([[0, 0], [8, 0], [8, -11], [0, -11]]) + np.array([500_020, 5_400_000])
TYPED = " ".join(f"{x},{y}" for x, y in CORNERS)


@pytest.fixture
def make(tmp_path):
    """Two rows of three plots, unless told otherwise."""

    def run(design=None, **options):
        if design:
            (tmp_path / "design.csv").write_bytes(design.encode())
            options["design"] = tmp_path / "design.csv"
        options = {"corners": TYPED, "rows": 2, "columns": 3, "crs": CRS} | options
        out = countgeo.plots(out=tmp_path / "plots.gpkg", overwrite=True, **options).out
        return read_layer(out, "plots")

    return run


def as_map(plots, column="plot"):
    return plots.pivot(index="row", columns="column", values=column).to_numpy().tolist()


def test_alleys_lie_between_plots_that_reach_the_corners(make):
    plots = make(row_alley="1m", column_alley="100cm")
    expected = [[x, y - 5, x + 2, y] for y in (0, -6) for x in (0, 3, 6)]
    assert plots.bounds.to_numpy() - np.tile(CORNERS[0], 2) == pytest.approx(
        np.array(expected), abs=2e-3
    )
    assert plots.crs == CRS


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({}, [[1, 2, 3], [4, 5, 6]]),
        ({"numbering": "serpentine"}, [[1, 2, 3], [6, 5, 4]]),
        ({"numbering": "column-wise"}, [[1, 3, 5], [2, 4, 6]]),
        ({"numbering": "column-serpentine"}, [[1, 4, 5], [2, 3, 6]]),
        (
            {"numbering": "serpentine", "first": 101, "step": 100},
            [[101, 102, 103], [203, 202, 201]],
        ),
    ],
)
def test_numbering(make, options, numbers):
    plots = make(**options)
    assert as_map(plots) == as_map(plots, "field_id") == numbers
    assert as_map(plots.assign(x=plots.centroid.x.rank(method="dense")), "x") == [[1, 2, 3]] * 2


@given(st.integers(1, 6), st.integers(1, 6), st.floats(0, 7), st.booleans(), st.integers(0, 99))
def test_plots_with_no_alleys_partition_any_trial(rows, columns, angle, mirrored, seed):
    xy = CORNERS - CORNERS[0] + np.random.default_rng(seed).uniform(-1.5, 1.5, (4, 2))
    turn = Affine.rotation(np.degrees(angle)) @ Affine.scale(-1 if mirrored else 1, 1)
    corners = Corners(transform_xy(turn, xy), None)
    shapes = Layout(rows, columns, "serpentine").shapes(corners, 0, 0)
    assert shapely.area(shapes).sum() == pytest.approx(corners.outline.area)
    assert shapely.union_all(shapes).symmetric_difference(corners.outline).area < 1e-6
    assert shapes[0].distance(shapely.Point(corners.xy[0])) < 1e-9
    assert (shapely.distance(shapes[:-1], shapes[1:]) < 1e-9).all()  # A walk with no jumps.


def test_corners_may_be_typed_drawn_or_surveyed(make, tmp_path):
    expected = make(row_alley=1)
    same = Affine.identity()
    lon_lat = reproject(CORNERS, CRS, LON_LAT)
    lines = ["name;Latitude;Longitude", *(f"peg;{lat};{lon}" for lon, lat in lon_lat)]
    (tmp_path / "rtk.csv").write_text("\n".join(lines).replace(".", ","))
    for corners in (
        write_fields(tmp_path / "outline.gpkg", [shapely.Polygon(CORNERS)], same),
        write_fields(tmp_path / "pegs.geojson", shapely.points(CORNERS[[0, 1, 3, 2]]), same),
        tmp_path / "rtk.csv",
    ):
        plots = make(corners=corners, crs=None, row_alley=1).to_crs(CRS)
        assert plots.hausdorff_distance(expected).max() < 1e-3


def test_a_scene_lends_its_crs_and_shows_misplaced_corners(make, tmp_path):
    scene = write_raster(tmp_path / "ortho.tif", noise(64, 64))
    assert make(scenes=scene, crs=None).crs == CRS
    swapped = reproject(CORNERS, CRS, LON_LAT)[:, ::-1]
    with pytest.raises(countgeo.InputError, match="longitude before latitude"):
        make(scenes=scene, corners=swapped, crs="EPSG:4326")


def test_a_design_joins_by_plot_and_keeps_names_as_text(make):
    lines = ["Trial 7;;;", "", "Plot No.;Entry;Line;Rate (kg/ha)"]
    lines += [f"{plot};00{plot};1.{plot}0;{plot},5" for plot in (6, 5, 4, 3, 2, 1)]
    plots = make("\ufeff" + "\r\n".join(lines), numbering="serpentine")
    assert as_map(plots, "Entry") == [["001", "002", "003"], ["006", "005", "004"]]
    assert plots.Line[0] == "1.10"
    assert plots["Rate (kg/ha)"].tolist() == [1.5, 2.5, 3.5, 4.5, 5.5, 6.5]


def test_a_design_with_places_gives_the_plots_their_numbers(make):
    plots = make("PLOT,ROW,COL,geom,rep\nA7,2,3,x,1\nB2,1,1,y,2\n").fillna({"plot": ""})
    assert as_map(plots) == [["B2", "", ""], ["", "", "A7"]]
    assert plots.rep.dropna().tolist() == [2, 1]


def test_every_plot_gets_an_id_that_is_its_own(make):
    plots = make("plot,row,col,Field_ID\n7,1,1,North\n8,1,2,North\n8,2,1,North\n")
    assert as_map(plots, "field_id") == [["7", "r1c2", "r1c3"], ["r2c1", "r2c2", "r2c3"]]
    assert plots.design_Field_ID[0] == "North"


@pytest.mark.parametrize("design", ["row,col,Plot (m2)\n1,1,4.5", "row,col,plot\n1,1,"])
def test_an_area_or_a_blank_column_does_not_name_the_plots(make, design):
    assert as_map(make(design)) == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("name", ["outline.shp", "outline.kml"])
def test_a_polygon_whose_format_may_reverse_it_is_refused(make, tmp_path, name):
    outline = shapely.Polygon(CORNERS[[0, 3, 2, 1]])
    with pytest.raises(countgeo.InputError, match="four points"):
        make(corners=write_fields(tmp_path / name, [outline], Affine.identity()), crs=None)


def test_plots_that_a_gis_is_editing_are_not_replaced(make, tmp_path):
    make()
    with closing(sqlite3.connect(tmp_path / "plots.gpkg")) as gis:
        gis.executescript("PRAGMA journal_mode = WAL; DELETE FROM plots WHERE plot = 1")
        with pytest.raises(countgeo.InputError, match="QGIS"):
            make()
    assert len(read_layer(tmp_path / "plots.gpkg", "plots")) == 5


def test_corners_that_only_touch_a_plain_image_are_refused(make, tmp_path):
    plain = write_raster(tmp_path / "b.png", noise(64, 64), None, None, "PNG")
    with pytest.raises(countgeo.InputError, match="none of the scenes"):
        make(scenes=plain, crs=None, corners="0,0 64,0 64,64 0,64")


@pytest.mark.parametrize(
    ("header", "positions", "warns"),
    [
        ("Plot,Range,Row", ["1,1", "1,2", "1,3", "2,1", "2,2", "2,3"], False),
        ("Plot,Row,Range", ["1,1", "1,2", "1,3", "2,1", "2,2", "2,3"], False),
        ("Plot,Range,Row", ["5,1", "5,3", "5,5", "6,1", "6,3", "6,5"], False),
        ("Plot,Range,Row", ["1,1", "1,2", "1,3", "2,3", "2,2", "2,1"], True),
    ],
)
def test_rows_and_ranges_of_a_design_that_is_joined_by_plot(make, caplog, header, positions, warns):
    lines = [f"{plot},{position}" for plot, position in enumerate(positions, 1)]
    make("\n".join([header, *lines]), join="plot")
    assert ("Check --numbering" in caplog.text) == warns


def test_a_design_and_corners_from_one_workbook(tmp_path):
    design = [["Plot", "Entry", "Yield"], *([plot, "007", plot / 10] for plot in range(1, 7))]
    book = write_workbook(
        tmp_path / "t.xlsx", Design=design, Corners=[["x", "y"], *CORNERS.tolist()]
    )
    out = countgeo.plots(
        out=tmp_path / "p.gpkg", corners=book, design=book, rows=2, columns=3, crs=CRS
    ).out
    assert read_layer(out, "plots").loc[2, ["plot", "Entry", "Yield"]].tolist() == [3, "007", 0.3]


def test_ranges_run_the_way_that_the_user_says(make):
    design = "range,row,entry\n" + "".join(f"{a},{b},e{a}{b}\n" for a in "12" for b in "123")
    with pytest.raises(countgeo.InputError, match="--join range,row"):
        make(design)
    plots = make(design, join="range,row")
    assert as_map(plots, "entry") == [["e11", "e12", "e13"], ["e21", "e22", "e23"]]
    assert as_map(plots, "design_row") == [[1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"design": "plot,entry\n101,a"}, "line 2: plot 101 .* plots 1 to 6. .*--first"),
        ({"design": "row,col\n3,1"}, "row 3, column 1 is not in the trial"),
        ({"design": "plot,entry\n1,a\n1,b"}, "line 3: plot 1 is also on line 2"),
        ({"design": "plot,entry\n1,a\n,b"}, "line 3: it has no plot"),
        ({"design": "unit,entry\n1,a"}, "no header .*--join"),
        ({"design": "plot,entry\nA1,a"}, "line 2: 'A1' is not a number.*--join ROW,COLUMN"),
        ({"corners": [[1, 2], [3]]}, "not pairs of numbers"),
        ({"corners": "1,2 3,4"}, "not four pairs"),
        ({"corners": CORNERS[[0, 2, 1, 3]]}, "does not go round"),
        ({"crs": None}, "no CRS"),
        ({"crs": "EPSG:4326"}, "cannot hold"),
        ({"row_alley": "50"}, "leaves no room"),
        ({"row_alley": "5px"}, "in metres"),
        ({"step": 2}, "two plots one number"),
        ({"rows": 10**9}, "more than 1,000,000"),
        ({"grid": "10m"}, "plain squares"),
    ],
)
def test_refusals(make, tmp_path, options, message):
    with pytest.raises(countgeo.InputError, match=message):
        make(**options)
    assert not (tmp_path / "plots.gpkg").exists()


def test_a_grid_covers_its_scenes_and_keeps_its_names_as_more_come(tmp_path):
    scenes = [write_raster(tmp_path / f"{i}.tif", noise(64, 64), elsewhere(i)) for i in (0, -1)]
    one, both = (
        read_layer(countgeo.plots(some, tmp_path / f"{len(some)}.gpkg", grid="10m").out, "plots")
        for some in (scenes[:1], scenes)
    )
    footprint = shapely.box(*TRANSFORM @ (0, 64), *TRANSFORM @ (64, 0))
    shared = one.intersection(footprint).area
    assert shared.min() > 0
    assert shared.sum() == pytest.approx(footprint.area)
    kept = both.set_index("field_id").geometry[one.field_id]
    assert kept.geom_equals(one.geometry, align=False).all()


def test_a_grid_is_in_true_metres_or_in_pixels(tmp_path):
    degrees = Affine(1e-5, 0, 151.2, 0, -1e-5, -33.9)
    scene = write_raster(tmp_path / "a.tif", noise(64, 64), degrees, "EPSG:4326")
    assert countgeo.plots(scene, tmp_path / "a.gpkg", grid=20).crs == "EPSG:32756"
    with pytest.raises(countgeo.InputError, match="more than 1,000,000"):
        countgeo.plots(scene, tmp_path / "b.gpkg", grid="0.1cm")
    plain = write_raster(tmp_path / "b.png", noise(64, 96), None, None, "PNG")
    squares = read_layer(countgeo.plots(plain, tmp_path / "b.gpkg", grid="32px").out, "plots")
    assert (len(squares), squares.total_bounds.tolist()) == (6, [0, -64, 96, 0])


def test_the_command_makes_a_grid(tmp_path):
    scene = write_raster(tmp_path / "a.tif", noise(64, 64))
    command = ["plots", str(scene), "--grid", "10m", "--out", str(tmp_path / "grid.gpkg")]
    assert "squares of 10 m" in CliRunner().invoke(cli, command).stdout


def test_the_command_reads_a_config_and_spares_an_existing_file(tmp_path):
    settings = f"corners = {CORNERS.tolist()}\nrows = 2\ncolumns = 4\ncrs = '{CRS}'\nrow-alley = 1"
    (tmp_path / "trial.toml").write_text(settings)
    command = ["plots", "--config", str(tmp_path / "trial.toml"), "--out", str(tmp_path / "p.gpkg")]
    assert (
        "8 plots, each 2.00 m along its row and 5.00 m" in CliRunner().invoke(cli, command).stdout
    )
    assert CliRunner().invoke(cli, [*command, "--rows", "1"]).exit_code == 2
    assert len(read_layer(tmp_path / "p.gpkg", "plots")) == 8
