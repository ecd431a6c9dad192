"""Counts for images and for plots."""

import pytest
import shapely

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import read_fields
from tests.pipeline.labels.support import load, write_csv, write_workbook
from tests.support import write_fields

PLOTS = [shapely.box(left, 10, left + 40, 50) for left in (0, 50, 100)]


@pytest.fixture
def table(tmp_path):
    return lambda text: write_csv(tmp_path / "counts.csv", text, [])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("image,plants\na.tif,12\nb.tif,5", {}),
        ("variety,image,count\nMax,a.tif,12\nSD,b.tif,5", {}),
        ("Image,rep,N\na.tif,1,12\nb.tif,2,5", {}),
        ("image,car,bus,Total\na.tif,10,2,12\nb.tif,5,0,5", {}),
        ("image,car,bus,van\na.tif,10,2,1\nb.tif,5,0,1", {"classes": ["Car", "bus"]}),
        ("image,car,bus\na.tif,12,2\nb.tif,5,0", {"count_column": "Car"}),
        ("image,class,count\na.tif,car,10\na.tif,bus,2\nb.tif,car,5", {}),
        ("image,x,y,count\na.tif,,,12\nb.tif,,,5", {}),
        ("survey id,image,adult,chick,x,y\n,a.tif,10,2,,\n,b.tif,5,0,,", {}),
        (
            "survey id,image,adult,chick,x,y,wind\n,a.tif,12,2,9,8,3\n,b.tif,5,0,7,6,3",
            {"classes": ["adult"]},
        ),
    ],
)
def test_tallies(table, pair, text, options):
    assert [area.total for area in load(pair, table(text), **options)] == [12, 5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image,car,bus\na.tif,10,2", "--count-column, or each class's column with --class"),
        ("image,altitude\na.tif,30", "no count column"),
        ("image,car,x,y\na.tif,10,,", "no count column"),
        ('image,count\na.tif,"1,200"', "could be 1200 or 1.2"),
        ("image,count\na.tif,1.200", "could be 1.2 or 1200"),
        ("image;count\na.tif;1.200", "could be 1.2 or 1200"),
        ("image;count\na.tif;1,200", "could be 1200 or 1.2"),
        ("image,count\na.tif,3\nTotal,3", "line 3: it summarises"),
        ("image,count\na.tif,3\n,3", "line 3: .*if it is a total, delete it"),
        ("image,Count (per m2)\na.tif,3.5", "seems to hold densities"),
        ("image,count\na.tif,3\na.tif,3", "counts a.tif more than once"),
        ("plot,count\n7,3", "Pass their polygons as --fields"),
    ],
)
def test_refusals(table, scene, text, cause):
    with pytest.raises(InputError, match=cause):
        load([scene], table(text))


class TestPlots:
    def counts(self, tmp_path, scenes, path, ids=(9, 8, 7), column="Plot", **options):
        plots = write_fields(tmp_path / "plots.gpkg", PLOTS, **{column: ids})
        areas = load(scenes, path, fields=read_fields(plots), **options)
        return {area.name: (area.total, area.region.bounds[0]) for area in areas}

    def test_ids_that_a_spreadsheet_changes(self, tmp_path, scene, table):
        book = write_workbook(tmp_path / "c.xlsx", counts=[["plot", "count"], [7, 12]])
        assert self.counts(tmp_path, [scene], book, ("009", "008", "007")) == {"007": (12, 100)}
        ids = ("1.1", "1.10", "2")
        assert self.counts(tmp_path, [scene], table("plot,count\n1.10,3"), ids) == {"1.10": (3, 50)}
        book = write_workbook(tmp_path / "c.xlsx", counts=[["plot", "count"], [1.10, 3]])
        with pytest.raises(InputError, match=r"the fields 1\.1 and 1\.10 apart"):
            self.counts(tmp_path, [scene], book, ids)

    @pytest.mark.parametrize("ids", [(9, 8, 7), ("9", "8", "7"), (9.0, 8.0, 7.0)])
    @pytest.mark.parametrize(
        "text",
        [
            "plot,count\n7,12\n8,\n9,0",
            'Plot,Plants\n7.0,12\n"9",0',
            "plot,row,col,count\n7,1,1,12\n9,1,3,0",
            "image,plot,count\na.tif,7,12\na.tif,9,0\njune.tif,7,30",
        ],
    )
    def test_counts_join_by_id(self, tmp_path, table, scene, ids, text):
        assert self.counts(tmp_path, [scene], table(text), ids) == {"7": (12, 100), "9": (0, 0)}

    def test_a_workbook_and_a_column_of_another_name(self, tmp_path, scene):
        path = write_workbook(tmp_path / "a.xlsx", counts=[["plot", "count"], [2, 1200]])
        with pytest.raises(InputError, match=r"no column plot.*--id-column"):
            self.counts(tmp_path, [scene], path, column="unit")
        found = self.counts(tmp_path, [scene], path, (3, 1, 2), "unit", id_column="unit")
        assert found == {"2": (1200, 100)}

    @pytest.mark.parametrize(
        ("rows", "ids", "cause"),
        [
            ("7,1\n70,2", (9, 8, 7), "match no field .*'70'"),
            ("7,1\n7.0,2", (9, 8, 7), "counts plot 7 more than once"),
            ("7,1", (9, 7, 7), "match several fields .*'7'"),
        ],
    )
    def test_refusals(self, tmp_path, table, scene, rows, ids, cause):
        with pytest.raises(InputError, match=cause):
            self.counts(tmp_path, [scene], table(f"plot,count\n{rows}"), ids)

    def test_a_column_of_the_fields_that_is_text(self, tmp_path, scene):
        with pytest.raises(InputError, match=r"could be 1200 or 1\.2"):
            self.counts(tmp_path, [scene], None, ("1,200", "3", ""), "n", count_column="n")
