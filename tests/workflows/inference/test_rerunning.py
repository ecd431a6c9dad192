"""Running again: only new work is done, and nothing of the user's is lost."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import geopandas as gpd
import pyproj
import pytest
import shapely
from affine import Affine

import countgeo
from countgeo.cluster import worker
from countgeo.cluster.cluster import Cluster
from countgeo.inputs.options import Inputs
from tests.support import (
    CRS,
    TRANSFORM,
    noise,
    random_model,
    read_layer,
    read_run,
    save_model,
    write_fields,
    write_raster,
)
from tests.workflows import rig

BOXES = [shapely.box(0, 0, 300, 100), shapely.box(300, 0, 900, 100)]


def add_scene(name, left, seed=0):
    write_raster(
        f"scenes/{name}.tif", noise(100, 300, seed=seed), TRANSFORM @ Affine.translation(left, 0)
    )


def infer(out="counts.gpkg", scenes="scenes", **options):
    return countgeo.infer(scenes, out, **{"fields": "fields.gpkg", "tile_size": 128} | options)


def execute(script):
    with closing(sqlite3.connect("counts.gpkg")) as database:
        # GDAL's triggers name these, and no edit here touches a geometry.
        for name in ("ST_IsEmpty", "ST_MinX", "ST_MaxX", "ST_MinY", "ST_MaxY"):
            database.create_function(name, 1, lambda geometry: 0)
        database.executescript(script)


@pytest.fixture
def first(job):
    add_scene("a", 0)
    write_fields(job / "fields.gpkg", BOXES, name=["west", "east"])
    return infer()


@pytest.fixture
def no_cluster(first, monkeypatch):
    monkeypatch.setattr(Cluster, "connect", lambda *_: pytest.fail("A cluster was started."))


class TestOnlyNewWorkIsDone:
    def test_nothing_new(self, first, no_cluster):
        before = first.out.stat()
        again = infer()
        assert (again.count, again.points, again.tiles_counted) == (first.count, first.points, 0)
        assert first.out.stat().st_mtime_ns == before.st_mtime_ns

    def test_nothing_new_opens_no_scene(self, first, job, monkeypatch):
        (job / "scenes/a.tif.aux.xml").write_text("<PAMDataset/>")  # As a GIS leaves it.
        assert infer().tiles_counted == 0
        monkeypatch.setattr(Inputs, "open_scenes", lambda *_: pytest.fail("A scene was opened."))
        assert replace(infer(), tiles_counted=first.tiles_counted, seconds=first.seconds) == first

    def test_a_file_beside_a_scene_that_moves_it(self, first, job):
        moved = ",".join(map(str, (TRANSFORM @ Affine.translation(300, 0)).to_gdal()))
        sidecar = f"<PAMDataset><GeoTransform>{moved}</GeoTransform></PAMDataset>"
        (job / "scenes/a.tif.aux.xml").write_text(sidecar)
        assert read_layer(infer().out, "counts").coverage.tolist() == [0, 0.5]

    def test_a_model_that_is_replaced(self, first, job):
        (job / "model.safetensors").unlink()
        save_model(job / "model.safetensors", random_model(seed=1))
        with pytest.raises(countgeo.InputError, match="another model"):
            infer()

    def test_a_model_that_is_replaced_and_not_the_one_that_the_output_names(self, job):
        add_scene("a", 0)
        (job / "model.safetensors").rename(job / "first.safetensors")
        (job / "model.safetensors").write_bytes((job / "first.safetensors").read_bytes())
        infer(model="first.safetensors")
        infer()
        save_model(job / "model.safetensors", random_model(seed=1))
        with pytest.raises(countgeo.InputError, match="another model"):
            infer()

    def test_fields_with_the_outputs_own_name(self, job):
        add_scene("a", 0)
        for names in (["west", "east"], ["left", "right"]):
            write_fields(job / "fields.gpkg", BOXES, name=names)
            assert read_layer(infer("results/fields.gpkg").out, "counts").name.tolist() == names

    def test_a_new_scene_and_then_a_changed_one(self, first):
        for seed in (1, 2):
            add_scene("b", 300, seed)
            again, fresh = infer(), infer(f"fresh-{seed}.gpkg")
            assert fresh.tiles_counted - first.tiles_counted < again.tiles_counted
            assert again.tiles_counted < fresh.tiles_counted
            rig.assert_same_result(again.out, fresh.out)

    def test_a_changed_attribute_needs_no_counting(self, first, no_cluster):
        write_fields("fields.gpkg", BOXES, name=["west", "orient"])
        assert infer().count == first.count
        assert read_layer(first.out, "counts").name.tolist() == ["west", "orient"]

    def test_a_deleted_output_or_layer_comes_back(self, first, no_cluster):
        first.out.unlink()
        assert infer().points == first.points
        execute("DROP TABLE count_map; DELETE FROM gpkg_contents WHERE table_name = 'count_map'")
        infer()
        assert len(read_layer(first.out, "count_map")) == first.tiles_counted

    def test_without_its_saved_work_all_is_counted_again(self, first):
        shutil.rmtree(".counts.gpkg.work")
        add_scene("b", 300)
        assert infer().tiles_counted == infer("fresh.gpkg").tiles_counted

    def test_overwrite_counts_again(self, first):
        assert infer(overwrite=True).tiles_counted == first.tiles_counted

    def test_the_precision_that_auto_first_chose_is_kept(self, job, monkeypatch):
        for best in ("bf16", "fp32"):  # The second run lands on other hardware.
            monkeypatch.setattr(
                worker,
                "choose_precision",
                lambda name, *_, best=best: best if name == "auto" else name,
            )
            add_scene("a", 0)
            assert infer().precision == read_run("counts.gpkg")["precision"] == "bf16"
            (job / "counts.gpkg").unlink()

    def test_saved_work_of_another_model_is_not_used(self, first, job):
        first.out.unlink()
        other = infer(model=save_model(job / "other.safetensors", random_model(seed=1)))
        assert other.tiles_counted == first.tiles_counted
        assert other.count != first.count


class TestASceneIsKnownByItsPlace:
    def test_another_file_of_the_same_name_is_refused(self, first, job, monkeypatch):
        (job / "july/scenes").mkdir(parents=True)
        monkeypatch.chdir("july")
        add_scene("a", 0, seed=1)
        with pytest.raises(countgeo.InputError, match=r"job/scenes/a\.tif .*is another file"):
            infer("../counts.gpkg", fields="../fields.gpkg", model="../model.safetensors")

    def test_another_name_for_the_same_file(self, first, job):
        add_scene("b", 300)
        assert infer(scenes=job / "scenes").scenes == 2
        (job / "scenes/a.tif").write_bytes(b"")
        assert list(infer().failed) == ["scenes/a.tif"]
        assert len(list(job.glob("counts.*.gpkg"))) == 1

    def test_a_project_that_moves(self, first, job, monkeypatch):
        monkeypatch.chdir(job.rename(job.with_name("moved")))
        add_scene("b", 300)
        assert infer().count > first.count

    def test_an_output_that_moves_alone(self, first, job):
        infer(scenes=job / "scenes")
        add_scene("b", 300)
        assert infer(first.out.rename("../moved.gpkg"), job / "scenes").count > first.count


class TestNothingIsLost:
    def test_a_change_of_model_or_shapes_is_told_in_words(self, first, job):
        infer(overwrite=True, inset=5, fields_layer="fields", fields_crs=CRS)
        run = read_run(first.out)
        assert (run["inset"], run["fields_layer"], run["fields_crs"]) == ("5.0", "fields", CRS)
        assert infer(inset=5).tiles_counted == 0
        other = save_model(job / "other.safetensors", random_model(seed=1))
        for words, options in {
            "shapes differ.*--inset was 5.0 and is now unset": {},
            "fields.gpkg, and this run has none": {"fields": None},
            "another model": {"model": other},
        }.items():
            with pytest.raises(countgeo.InputError, match=words):
                infer(**options)

    def test_a_file_that_cannot_be_carried_over_is_kept(self, first, job):
        execute("CREATE TABLE mine AS SELECT 5; DROP TABLE run")
        theirs = Path("counts.gpkg").read_bytes()
        infer(overwrite=True)
        [copy] = job.glob("counts.*.gpkg")
        assert copy.read_bytes() == theirs

    def test_a_run_that_would_lose_counts_is_refused(self, first, job):
        before = first.out.read_bytes()
        other_precision = "bf16" if first.precision == "fp32" else "fp32"
        for named, options in {
            "model": {"model": save_model(job / "other.safetensors", random_model(seed=1))},
            "fields": {"fields": write_fields("other.gpkg", BOXES[:1])},
            "points": {"points": False},
            "precision": {"precision": other_precision},
            "scenes/a.tif": {"scenes": write_raster("b.tif", noise(99, 99))},
        }.items():
            with pytest.raises(countgeo.InputError, match=f"{named}.*would be lost.*--overwrite"):
                infer(**options)
        assert first.out.read_bytes() == before

    def test_other_files_are_refused(self, first):
        write_fields("theirs.gpkg", BOXES)
        with pytest.raises(countgeo.InputError, match="something other than countgeo"):
            infer("theirs.gpkg")
        with pytest.raises(countgeo.InputError, match="one of the inputs"):
            infer("fields.gpkg", overwrite=True)
        execute("UPDATE run SET value = '2' WHERE setting = 'format_version'")
        with pytest.raises(countgeo.InputError, match="a newer countgeo"):
            infer()

    @pytest.mark.parametrize("overwrite", [False, True])
    def test_added_layers_and_styles_are_carried_over(self, first, job, overwrite):
        notes = gpd.GeoDataFrame({"note": ["gate"]}, geometry=[shapely.Point(1, 2)], crs=4326)
        notes.to_file(first.out, layer="notes")
        execute(
            "INSERT INTO layer_styles (f_table_name, styleQML, useAsDefault) "
            "VALUES ('counts', '<qgis/>', 1);"
            "UPDATE layer_styles SET styleQML = '<qgis></qgis>' WHERE f_table_name = 'points'"
        )
        add_scene("b", 300)
        assert infer(overwrite=overwrite).count > first.count
        assert read_layer(first.out, "notes").equals(notes)
        styles = read_layer(first.out, "layer_styles")
        defaults = styles[styles.useAsDefault].set_index("f_table_name").styleQML
        assert (defaults["counts"], defaults["points"]) == ("<qgis/>", "<qgis></qgis>")
        assert sorted(styles.f_table_name) == ["counts", "counts", "points", "points", "scenes"]
        assert not list(job.glob("counts.*.gpkg"))

    @pytest.mark.parametrize(
        "edit",
        [
            'UPDATE counts SET "count" = 7',
            "ALTER TABLE counts ADD COLUMN remark TEXT",
            "DELETE FROM points WHERE fid = 3",
            "INSERT INTO run (setting, value) VALUES ('pilot', 'Ann')",
        ],
    )
    def test_a_file_with_edited_rows_is_kept(self, first, job, edit):
        execute(edit)
        edited = first.out.read_bytes()
        for seed in (1, 2):
            add_scene("b", 300, seed)
            infer()
        [copy] = job.glob("counts.*.gpkg")
        assert copy.read_bytes() == edited

    def test_so_is_one_with_the_counts_of_a_scene_that_now_fails(self, first, job):
        add_scene("b", 300)
        (job / "scenes/a.tif").write_bytes(b"")
        assert list(infer().failed) == ["scenes/a.tif"]
        [copy] = job.glob("counts.*.gpkg")
        assert read_layer(copy, "counts")["count"].sum() == pytest.approx(first.count)

    def test_an_editor_that_is_open_or_has_crashed(self, first, job, processes):
        editing = (
            "import sqlite3; file = sqlite3.connect('counts.gpkg');"
            "file.executescript('PRAGMA journal_mode=WAL; CREATE TABLE mine AS SELECT 5');"
            "print(flush=True); input()"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        editor = processes.start(sys.executable, "-c", editing, **pipes)
        editor.stdout.readline()
        add_scene("b", 300)
        with pytest.raises(countgeo.InputError, match="open in another program"):
            infer()
        editor.kill()
        editor.wait()
        assert infer().count > first.count
        with closing(sqlite3.connect(first.out)) as database:
            assert database.execute("SELECT * FROM mine").fetchall() == [(5,)]


def test_an_output_that_changes_during_the_checks_loses_no_scene(job, monkeypatch):
    add_scene("a", 0)
    add_scene("b", 300)
    infer(fields=None)
    open_scenes = Inputs.open_scenes
    monkeypatch.setattr(
        Inputs, "open_scenes", lambda *a: os.utime("counts.gpkg") or open_scenes(*a)
    )
    with pytest.raises(countgeo.InputError, match="changed while it was read"):
        infer(scenes="scenes/a.tif", fields=None)
    assert len(read_layer("counts.gpkg", "counts")) == 2


def test_a_crs_object_is_recorded_and_a_users_setting_survives_a_recount(job):
    crs = pyproj.CRS(CRS)
    infer(scene_crs=crs, fields_crs=crs)
    execute("INSERT INTO run (setting, value) VALUES ('note', 'mine')")
    run = read_run(countgeo.recount("counts.gpkg", "fields.gpkg").out)
    assert (run["scene_crs"], run["note"]) == (CRS, "mine")
