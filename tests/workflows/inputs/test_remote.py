"""Scenes behind https:// and s3://, on real servers that listen on loopback."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from xml.sax.saxutils import escape

import boto3
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import trustme
from botocore.config import Config

import countgeo
from countgeo.errors import InputError
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery import handles
from countgeo_pipeline.imagery.reader import read_window
from countgeo_pipeline.imagery.scene import open_scene
from tests.support import noise, read_layer, write_raster
from tests.workflows import range_server
from tests.workflows.range_server import LOGIN, TOGETHER, TOKEN
from tests.workflows.rig import run_cli

PIXELS = noise(512, 512)
CORNER = Box(448, 448, 512, 512)
KEYS = {"AWS_ACCESS_KEY_ID": "fake-s3cr3t-id", "AWS_SECRET_ACCESS_KEY": "fake-t0k3n"}
MOTO = """
import threading
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
threading.Event().wait()
"""


@contextmanager
def serving(*arguments, folder):
    """Run a server that prints its port."""
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, **quiet) as process:
        try:
            yield f"127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name in ("open", "signed", "private", "flaky", "dying"):
        write_raster(folder / f"{name}.tif", PIXELS, tiled=True, blockxsize=64, blockysize=64)
    return folder


@pytest.fixture(scope="module")
def environment(folder):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        nowhere = str(folder / "none")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CPL_AWS_CREDENTIALS_FILE"):
            patch.setenv(name, nowhere)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        yield patch


@pytest.fixture(scope="module")
def https(folder, environment):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        folder / "key.pem"
    )
    environment.setenv("GDAL_CURL_CA_BUNDLE", str(folder / "ca.pem"))
    with serving(range_server.__file__, "key.pem", folder=folder) as address:
        yield f"https://{address}"


@pytest.fixture(scope="module")
def s3(folder, environment):
    with serving("-c", MOTO, folder=folder) as address:
        gdal = {"AWS_S3_ENDPOINT": address, "AWS_HTTPS": "NO", "AWS_VIRTUAL_HOSTING": "FALSE"}
        for name, value in (KEYS | gdal).items():
            environment.setenv(name, value)
        client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://{address}",
            config=Config(signature_version="s3v4"),
        )
        client.create_bucket(Bucket="flights")
        client.put_object(
            Bucket="flights", Key="may/a.tif", Body=(folder / "open.tif").read_bytes()
        )
        yield client


@pytest.fixture
def served(folder):
    """The statuses and sizes of the answers since the test began."""
    (folder / "served.log").write_text("")
    return lambda: np.loadtxt(folder / "served.log", dtype=int).T


@pytest.fixture
def assert_no_secrets(caplog, capfd, tmp_path, monkeypatch):
    """Looks through every log at its most talkative, the output, and any texts that it is given."""
    caplog.set_level(logging.INFO, "botocore")  # Only the test itself uses it, to sign a URL.
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(logging.getLogger("countgeo"), "propagate", True)
    monkeypatch.setenv("CPL_DEBUG", "ON")

    def check(*texts):
        files = [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
        assert any(record.name.startswith("rasterio") for record in caplog.records)
        for text in (caplog.text, *capfd.readouterr(), *files, *map(str, texts)):
            assert not [line for line in text.splitlines() if "s3cr3t" in line or "t0k3n" in line]

    return check


def assert_reads_corner(url):
    assert np.array_equal(read_window(open_scene(url), CORNER)[0], PIXELS[:, 448:, 448:])


def test_only_the_ranges_needed_are_fetched(https, served):
    assert_reads_corner(f"{https}/open.tif")
    assert 0 < served()[1].sum() < PIXELS.size / 5


def test_several_threads_read_one_scene_at_once(https, folder):
    pixels = noise(256, 2048)
    write_raster(folder / "together.tif", pixels, tiled=True)
    scene = open_scene(f"{https}/together.tif")
    # Each box lies in one block, which takes one request.
    boxes = [Box(512 * n + 300, 50, 512 * n + 400, 150) for n in range(TOGETHER)]
    with handles.closing_rasters(), ThreadPoolExecutor(TOGETHER) as pool:
        found = list(pool.map(lambda box: read_window(scene, box)[0], boxes))
    for box, values in zip(boxes, found, strict=True):
        assert np.array_equal(values, pixels[:, 50:150, box.left : box.right])


def test_a_failed_request_is_tried_again(https, served):
    assert_reads_corner(f"{https}/flaky.tif")
    assert 503 in served()[0]


def test_a_replaced_scene_and_its_mask_file_are_read_afresh(https, folder):
    write_raster(folder / "new.tif", noise(90, 90))
    assert open_scene(f"{https}/new.tif").width == 90
    write_raster(folder / "new.tif", noise(80, 80))
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False),
        rasterio.open(folder / "new.tif", "r+") as file,
    ):
        file.write_mask(np.eye(80, dtype=bool))
    assert read_window(open_scene(f"{https}/new.tif"), Box(0, 0, 80, 80))[1].sum() == 80
    handles.close_all()


def test_urls_count_as_the_file_does_and_keep_their_secrets(
    folder, https, s3, lively_model, tmp_path, assert_no_secrets
):
    presigned = s3.generate_presigned_url("get_object", {"Bucket": "flights", "Key": "may/a.tif"})
    good = [folder / "open.tif", f"{https}/signed.tif?{TOKEN}", "s3://flights/may/a.tif", presigned]
    good.append(f"{https}/private.tif".replace("//", f"//{LOGIN}@"))
    bad = [f"{https}/gone.tif?{TOKEN}", f"{https}/dying.tif?{TOKEN}", "s3://flights/gone.tif"]
    out = tmp_path / "counts.gpkg"
    result = countgeo.infer(
        good + bad,
        out,
        model=lively_model,
        overlap="separate",
        points=False,
        csv=tmp_path / "a.csv",
    )

    assert set(result.failed) == {url.partition("?")[0] for url in bad}
    counts = read_layer(out, "counts").set_index("scene")["count"].dropna()
    assert counts.tolist() == pytest.approx([counts[f"{https}/signed.tif"]] * len(good))
    assert_no_secrets(result)


@pytest.mark.parametrize("signed", [False, True])
def test_an_object_is_counted_again_only_once_it_has_changed(s3, lively_model, tmp_path, signed):
    where, out = {"Bucket": "flights", "Key": f"june/{signed}.tif"}, tmp_path / "counts.gpkg"

    def count(seed):
        s3.put_object(
            **where, Body=write_raster(tmp_path / "a.tif", noise(90, 90, seed=seed)).read_bytes()
        )
        url = "s3://{Bucket}/{Key}".format(**where)
        url = s3.generate_presigned_url("get_object", where) if signed else url
        return countgeo.infer(url, out, model=lively_model)

    first, same, changed = count(1), count(1), count(2)
    assert same.tiles_counted == 0 < first.tiles_counted == changed.tiles_counted
    assert same.count == first.count != changed.count


def test_a_refused_signature(https, lively_model, tmp_path, assert_no_secrets):
    url = f"{https}/signed.tif?{TOKEN}-expired"
    with pytest.raises(InputError, match=r"signed\.tif cannot be read.*403.*signature") as refusal:
        countgeo.infer(url, tmp_path / "counts.gpkg", model=lively_model)
    assert_no_secrets(
        refusal.getrepr(style="native"), countgeo.inspect(url, labels=url, fields=url)
    )


@pytest.mark.parametrize("name", ["signed", "dying", "gone"])
def test_a_url_inside_a_nested_vrt(https, folder, lively_model, tmp_path, assert_no_secrets, name):
    def write_vrt(path, source):
        rasterio.shutil.copy(folder / "open.tif", path, driver="VRT")
        path.write_text(path.read_text().replace(">open.tif<", f">{escape(source)}<"))
        return path

    url = f"/vsicurl/{https}/{name}.tif?{TOKEN}".replace("//", "//me:s3cr3t@").replace(" ", "%20")
    inner = write_vrt(folder / "inner.vrt", url)
    scenes = [write_vrt(folder / "outer.vrt", inner.name), folder / "open.tif"]
    result = countgeo.infer(scenes, tmp_path / "a.gpkg", model=lively_model, overlap="separate")
    assert len(result.failed) == (name != "signed")
    assert_no_secrets(result, countgeo.report(result.out))


@pytest.mark.parametrize(
    "command",
    [
        *(f"infer a.tif --{option} URL" for option in ("out", "fields", "csv", "density", "model")),
        *(f"infer a.tif --{option} URL" for option in ("slurm", "scheduler", "config")),
        *("plots --corners URL --rows 1 --columns 1", "plots a.tif --grid 9m --out URL"),
        *("recount URL", "report URL", "report a.gpkg --scenes a.tif URL", "demo --out URL"),
        *("evaluate a.tif --report URL", "refine a.tif --labels URL", "train a.tif --init URL"),
        *("train a.tif --recipe URL", "refine a.tif --regions URL"),
    ],
)
def test_a_url_where_a_local_file_is_wanted(command, lively_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COUNTGEO_MODEL", str(lively_model))
    write_raster("a.tif", noise(64, 64))
    for url in (f"https://{LOGIN}@127.0.0.1:1/a.gpkg?{TOKEN}", "PG:host=127.0.0.1 password=s3cr3t"):
        result = run_cli(*(url if word == "URL" else word for word in command.split()))
        assert result.exit_code == 2
        assert "s3cr3t" not in result.output
        assert "t0k3n" not in result.output


@pytest.mark.parametrize(
    "scene", ["PG:password=s3cr3t", "PG:password='s3cr3t?'", "127.0.0.1/a.tif?sig=s3cr3t"]
)
def test_a_scene_that_is_neither_a_file_nor_a_url(scene, lively_model):
    result = run_cli("inspect", scene, "--model", lively_model)
    assert result.exit_code == 2
    assert "s3cr3t" not in result.output


def test_a_url_that_could_name_two_hosts_is_not_read():
    with pytest.raises(InputError, match=r"^https://127.0.0.1:1/a.tif has a URL.*%2F"):
        open_scene("https://me:12/s3cr3t@127.0.0.1:1/a.tif")
