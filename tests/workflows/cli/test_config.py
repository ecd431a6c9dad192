from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from countgeo.cli.main import cli
from countgeo.errors import InputError
from countgeo.inputs.units import Length, parse_seconds


@pytest.fixture
def parse(tmp_path):
    """The options that a command would run with."""

    def run(text, command="infer", *arguments):
        (tmp_path / "job.toml").write_bytes(text.encode())
        arguments = ["--config", str(tmp_path / "job.toml"), *arguments]
        return (
            cli.commands[command]
            .make_context(command, arguments, cli.make_context("countgeo", [command]))
            .params
        )

    return run


def test_a_file_gives_what_the_command_line_would(parse):
    text = """\ufeff
        scenes = ["a.tif", "b.tif"]
        Tile-Size = 512
        value_range = [0, 4095]
        bands = [3, 2, 1]
        no-points = true
        inset = "0.5"
        fields = 'C:\\trial\\plots.shp'
    """
    line = "a.tif b.tif --tile-size 512 --value-range 0 4095 --bands 3,2,1 --no-points --inset 0.5"
    assert parse(text) == parse("", "infer", *line.split(), "--fields", r"C:\trial\plots.shp")


def test_one_value_stands_for_a_list(parse):
    options = parse('images = "tiles"\nclass = "car"', "evaluate")
    assert (options["images"], options["classes"]) == (("tiles",), ("car",))


def test_the_command_line_wins_then_the_commands_table(parse):
    text = 'scenes = "a"\nout = "top.gpkg"\n[infer]\nout = "table.gpkg"\n[train]\nseed = 1'
    assert parse(text)["out"] == "table.gpkg"
    assert parse(text, "infer", "--out", "line.gpkg")["out"] == "line.gpkg"


def test_a_path_may_start_at_home(parse):
    options = parse('scenes = ["~/a.tif", "~b.tif"]\nout = "~/c.gpkg"')
    assert options["scenes"] == (f"{Path.home()}/a.tif", "~b.tif")
    assert options["out"] == f"{Path.home()}/c.gpkg"


def test_inspect_reads_the_settings_of_infer(parse):
    job = (Path(__file__).parents[3] / "workflows/jobs/job.toml").read_text()
    assert parse(job, "inspect")["fields"] == "fields.gpkg"
    text = "inset = 1\n[inspect]\nmodel = 'a'\n[infer]\nmodel = 'b'\ninset = 2\nno-points = true"
    options = parse(text, "inspect")
    assert (options["model"], options["inset"]) == ("a", 2)
    for text in ("[infer]\ntilesize = 5", "[inspect]\nout = 'a.gpkg'"):
        with pytest.raises(click.BadParameter, match="no such option"):
            parse(text, "inspect")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tilesize = 5", "sets tilesize, and infer has no such option"),
        ("[inference]\nout = 'a'", "has a table [inference]"),
        ("out = a.gpkg", "is not a UTF-8 TOML file"),
        ('out = "C:\\users\\a.gpkg"', "Put a Windows path in single quotes"),
        ('out = "C:\\trial\\new.gpkg"', "Put a Windows path in single quotes"),
        ("tile-size = 1.5", "'1.5' is not a valid integer"),
        ("tile-size = 1\ntile_size = 2", "sets tile_size twice"),
        ("points = true\nno-points = true", "sets no-points twice"),
        ("value-range = 4095", "Takes 2 values"),
        ("overlap = 'twice'", "'twice' is not one of"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, text, cause):
    (tmp_path / "job.toml").write_text(text)
    result = CliRunner().invoke(cli, ["infer", "a.tif", "--config", tmp_path / "job.toml"])
    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.parametrize("name", cli.commands)
def test_every_command_takes_a_file(name):
    assert "--config FILE" in CliRunner().invoke(cli, [name, "--help"]).stdout


def test_units():
    assert [parse_seconds(text, "--wait") for text in (90, "90s", "1.5 M", "2h")] == [
        90,
        90,
        90,
        7200,
    ]
    assert Length.parse("20cm", "--radius") == Length(0.2, in_metres=True)
    assert Length.parse("10 px", "--radius") == Length(10, in_metres=False)
    with pytest.raises(InputError, match="--radius 6 is not a length"):
        Length.parse("6", "--radius")
    with pytest.raises(InputError, match="--wait 0 is not a duration"):
        parse_seconds("0", "--wait")
