import struct
import zlib

import pytest
import rasterio

from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.reader import read_window
from countgeo_pipeline.imagery.scene import open_scene
from tests.support import CRS, TRANSFORM, noise, write_raster

KINDS = {
    "striped.tif": {},
    "bands.tif": {"interleave": "band", "compress": "lzw"},
    "tiled.tif": {"tiled": True, "compress": "deflate"},
    "cog.tif": {"driver": "COG"},
    "a.png": {"driver": "PNG"},
    "a.jpg": {"driver": "JPEG"},
}


@pytest.mark.parametrize("kept", [0, 0.0005, 0.5, 0.98])
@pytest.mark.parametrize("name", KINDS)
def test_a_truncated_file_is_refused_on_opening(tmp_path, name, kept):
    path = write_raster(tmp_path / name, noise(600, 600), **KINDS[name])
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(SceneError, match=rf"(?i){name} .* copy it again"):
        open_scene(str(path))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_data_after_the_end_is_no_damage(tmp_path, name):
    path = write_raster(tmp_path / name, noise(60, 60), **KINDS[name])
    path.write_bytes(path.read_bytes() + b"a camera's own notes")
    assert open_scene(str(path)).width == 60


@pytest.mark.parametrize("name", ["bands.tif", "a.png"])
def test_damage_in_the_middle_fails_the_read(tmp_path, name):
    path = write_raster(tmp_path / name, noise(600, 600) // 16, **KINDS[name])
    data = path.read_bytes()
    path.write_bytes(data[:9000] + b"\xff" * 5000 + data[14_000:])
    with pytest.raises(SceneError, match="cannot be read"):
        read_window(open_scene(str(path)), Box(0, 0, 600, 600))


@pytest.mark.parametrize("side", [200_000, 2_000_000_000])
def test_a_png_header_that_claims_too_much(tmp_path, side):
    path = write_raster(tmp_path / "a.png", noise(20, 20), driver="PNG")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(SceneError, match=r"a\.png .*(claims|cannot be read)"):
        open_scene(str(path))


@pytest.mark.parametrize("name", ["striped.tif", "tiled.tif"])
@pytest.mark.parametrize("side", [60_000, 2_000_000_000])
def test_a_tiff_header_that_claims_too_much(tmp_path, name, side):
    path = write_raster(tmp_path / name, noise(300, 300), **KINDS[name])
    data = path.read_bytes()
    for tag in (256, 257):  # The width and the height, from a short to a long.
        data = data.replace(
            struct.pack("<HHII", tag, 3, 1, 300), struct.pack("<HHII", tag, 4, 1, side)
        )
    path.write_bytes(data)
    with pytest.raises(SceneError, match=rf"{name} .*(claims|cannot be read)"):
        open_scene(str(path))


@pytest.mark.parametrize(
    ("side", "block", "cause"), [(400_000, 8192, "The limits are"), (40_000, 40_000, "over 1 GiB")]
)
def test_the_limits(tmp_path, side, block, cause):
    layout = {"tiled": True, "blockxsize": block, "blockysize": block, "sparse_ok": True}
    path = tmp_path / "a.tif"
    rasterio.open(path, "w", "GTiff", side, side, 1, CRS, TRANSFORM, "uint8", **layout).close()
    with pytest.raises(SceneError, match=cause):
        open_scene(str(path))
