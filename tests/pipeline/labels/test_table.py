import numpy as np
import pytest

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.tables import Sheet
from countgeo_pipeline.labels.formats.table import read_table
from countgeo_pipeline.labels.options import LabelOptions
from tests.pipeline.labels.support import write_csv, write_workbook


@pytest.fixture
def read(tmp_path):
    def run(text):
        (tmp_path / "a.csv").write_bytes(text.encode())
        return read_table(tmp_path / "a.csv")

    return run


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n10.5,20\n1030,4.25\n",
        "\ufeffX,Y\r\n10.5,20\r\n1030,4.25",
        "x;y\n10,5;20\n1030;4,25\n",
        "x;y\n10,5;20\n1.030,0;4,25\n",
        'x,y\n"10,5",20\n1030,"4,25"\n',
        "x\ty\n10.5\t20\n1030\t4.25\n",
        "Trial 7, dotted in June\n\nx,y\n10.5,20\n,\n\n1030,4.25\n\n",
        "Count\nx;y\n10.5;20\n1030;4.25\n",
        "sep=;\nx;y\n10.5;20\n1030;4.25\n",
        ',note, Y (px) , X (px),\n0,"a, b", 20, 10.5,\n1,,4.25,1.03e3,\n',
        "col,row\n10.5,20\ncol,row\n1030,4.25\n",
        "x_min,y_min,x_max,y_max\n10,10,11,30\n1020,4,1040,4.5\n",
    ],
)
def test_as_spreadsheets_save_it(read, text):
    assert read(text).xy.tolist() == [[10.5, 20], [1030, 4.25]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("10,20\n30,40\n", "no header that names its coordinates"),
        ("x,y\n1,2\n3,four\n", "line 3: 'four' is not a number"),
        ("x,y\n1,2\n3,\n", "line 3: a coordinate is missing"),
        ("x,y\n1,5,2,5\n", "line 2: it has more cells than the header"),
        ("x;y\n1.234;20\n", "'1.234' could be 1.234 or 1234"),
        ('x,y,note\n1,2,"a\n3,4,b\n5,6,c\n', "a quotation mark is never closed"),
        ('x,y\n"1,200","2,345"\n', "'1,200' could be 1200 or 1.2"),
        (",x,y\n0,1,2\nGrand total:,1,2\n", "line 3: it summarises the other rows"),
        ("image,x,y,img_w,img_h\na,1,2,9,9\na,3,4,8,9", "line 3: its image has another width"),
        ("x,y,X\n1,2,3\n", "more than one x column"),
        ("image,x,y\na.tif,1,2\n,3,4\n", "line 3: it names no image"),
        ("row,column,lon,lat\n1,2,3.1,48.2\n", "both col, row and lon, lat"),
        ("image,x,y,width,height\na.tif,1,2,3,4\n", "a box's corner or its centre"),
    ],
)
def test_a_refusal_names_the_cause(read, text, cause):
    with pytest.raises(InputError, match=rf"a\.csv.*{cause}"):
        read(text)


def test_a_row_with_no_coordinates_lists_an_empty_image(read):
    marks = read("Filename,x,y,Label\na.tif,1,2,car\nb.tif,,,\n")
    assert (marks.images.tolist(), marks.classes.tolist()) == (["a.tif"], ["car"])
    assert marks.listed == ("a.tif", "b.tif")


def test_counts(read):
    counts = read("image;count\na.tif;12\nb.tif;\nc.tif;0\n")
    assert counts.images.tolist() == ["a.tif", "b.tif", "c.tif"]
    assert counts.counts == pytest.approx([12, float("nan"), 0], nan_ok=True)


def test_other_encodings_are_refused_where_they_matter(tmp_path):
    path = tmp_path / "a.csv"
    for name, encoding in (("image", "cp1252"), ("class", "cp1252"), ("note", "utf-16")):
        path.write_text(f"{name};x;y\nblé;1;2", encoding)
        with pytest.raises(InputError, match=r"not UTF-8.*Save the file as CSV UTF-8"):
            read_table(path)
    path.write_text("note;x;y\nblé;1;2", "cp1252")
    assert read_table(path).xy.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("filename,width,height,xmin,ymin,xmax,ymax\na,640,480,1,2,5,8", {"a": (640, 480)}),
        ("x,y,image_width,image_height\n1,2,640,480", {"": (640, 480)}),
        ("image,xmin,ymin,xmax,ymax,width,height\na,1,2,5,8,4,6", {}),
    ],
)
def test_a_stated_image_size(read, text, sizes):
    assert read(text).drawn_on == sizes


def test_a_row_of_means_in_any_language(read):
    rows = "".join(f"{at},{at * 10},{at % 3 * 50}\n" for at in range(12))
    with pytest.raises(InputError, match="line 14: it holds the average"):
        read(f"n,x,y\n{rows}Mittelwert,55,50")


def test_a_workbook(tmp_path):
    rows = [["Dotted in June"], [], ["Image", "X", "Y", "Note"], [7, 1.234, "20", "a,\nb,c,d,e"]]
    found = read_table(write_workbook(tmp_path / "a.xlsx", dots=rows))
    assert (found.images.tolist(), found.xy.tolist()) == (["7"], [[1.234, 20]])
    path = write_workbook(tmp_path / "a.xlsx", June=rows, July=[["x", "y"], ["#REF!", "#REF!"]])
    with pytest.raises(InputError, match=r"sheets June, July\. Choose one with --labels-layer"):
        read_table(path)
    with pytest.raises(InputError, match="line 2: '#REF!' is not a number"):
        read_table(path, LabelOptions(labels_layer="july"))
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        read_table(path)


def test_an_unnamed_mean_above_another_summary(tmp_path):
    dots = np.random.default_rng(0).uniform(0, 100, (8, 2))
    path = write_csv(tmp_path / "a.csv", "col,row", [*dots, dots.mean(axis=0), dots.std(axis=0)])
    with pytest.raises(InputError, match="line 10: it holds the average"):
        read_table(path)


def test_two_sheets_that_are_named_like_the_default(tmp_path):
    rows = [["x", "y"], [1, 2]]
    path = write_workbook(tmp_path / "a.xlsx", **{"Corners": rows, "corners v2": rows})
    with pytest.raises(InputError, match="has the sheets Corners, corners v2"):
        read_table(path, sheet=Sheet("Choose one", default="corners"))
