"""However pixels are stored, the same values and the same no-data come out."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.enums import ColorInterp

from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery import handles, reader
from countgeo_pipeline.imagery.reader import read_window
from countgeo_pipeline.imagery.scene import SceneOptions, open_scene
from tests.support import CRS, TRANSFORM, noise, write_raster

PIXELS = noise(70, 90)
VALID = np.indices((70, 90)).sum(axis=0) < 100
RED, GREEN, BLUE = ColorInterp.red, ColorInterp.green, ColorInterp.blue
OTHER, ALPHA = ColorInterp.undefined, ColorInterp.alpha


def read(path, **options):
    scene = open_scene(str(path), SceneOptions(**options))
    return read_window(scene, Box(0, 0, scene.width, scene.height))


def assert_reads(path, pixels=PIXELS, valid=True, atol=1e-3, **options):
    found, found_valid = read(path, **options)
    np.testing.assert_array_equal(found_valid, np.broadcast_to(valid, found_valid.shape))
    np.testing.assert_allclose(found[:, found_valid], pixels[:, found_valid], atol=atol)
    assert np.isfinite(found).all()


def edited(path, **properties):
    with rasterio.open(path, "r+") as file:
        for name, value in properties.items():
            setattr(file, name, value)
    return path


@pytest.fixture
def tif(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("striped.tif", {"compress": "lzw"}),
        ("one-strip.tif", {"compress": "deflate", "blockysize": 70}),
        ("tiled.tif", {"tiled": True, "blockxsize": 32, "blockysize": 32, "interleave": "band"}),
        ("big.tif", {"bigtiff": "yes"}),
        ("cog.tif", {"driver": "COG"}),
        ("a.png", {"driver": "PNG"}),
        ("a.jp2", {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}),
        ("a.vrt", {"driver": "VRT"}),
    ],
)
def test_lossless_containers(tif, name, profile):
    rasterio.shutil.copy(write_raster(tif, PIXELS), tif.with_name(name), **profile)
    assert_reads(tif.with_name(name))
    scene = open_scene(str(tif.with_name(name)))
    assert (scene.crs, scene.transform) == (CRS, TRANSFORM)


@pytest.mark.parametrize(
    "profile", [{"driver": "JPEG"}, {"compress": "jpeg", "photometric": "ycbcr"}], ids=str
)
def test_lossy_containers(tif, profile):
    flat = np.broadcast_to(np.uint8([200, 120, 40])[:, None, None], (3, 64, 64))
    assert_reads(write_raster(tif, flat, **profile), flat, atol=3)


class TestValues:
    def test_full_range_16_bit(self, tif):
        assert_reads(write_raster(tif, PIXELS.astype("uint16") * 257))

    @pytest.mark.parametrize("bits", [11, 12])
    def test_fewer_bits_from_metadata_or_the_option(self, tif, bits):
        white = 2**bits - 1
        stored = (PIXELS / 255 * white).round().astype("uint16")
        assert_reads(write_raster(tif, stored, nbits=bits), atol=0.1)
        assert_reads(write_raster(tif, stored), atol=0.1, value_range=(0, white))

    def test_reflectance_from_scale_and_offset(self, tif):
        write_raster(tif, (PIXELS / 255 * 10_000 + 1000).round().astype("int16"))
        assert_reads(edited(tif, scales=[1e-4] * 3, offsets=[-0.1] * 3), atol=0.02)

    def test_floats(self, tif):
        assert_reads(write_raster(tif, PIXELS / 255), value_range=(0, 1))
        assert open_scene(str(tif)).bands.value_range is None

    def test_a_range_for_deeper_scenes_leaves_8_bits_alone(self, tif):
        assert_reads(write_raster(tif, PIXELS), value_range=(0, 4095))


class TestBands:
    def test_blue_first_by_colour_tags(self, tif):
        write_raster(tif, PIXELS[::-1].astype("uint16") * 257)
        assert_reads(edited(tif, colorinterp=[BLUE, GREEN, RED]))

    def test_descriptions_outrank_default_tags(self, tif):
        stack = noise(70, 90, 5)
        write_raster(tif, stack[[2, 1, 0, 3, 4]], photometric="rgb")
        assert_reads(edited(tif, descriptions=["Blue", "Green", "Red", "Red edge", "NIR"]), stack)

    @pytest.mark.parametrize(
        "names",
        [
            "Blue-475,Green-560,Red-668,RedEdge-717",
            "B,G,R,NIR",
            "B2 (blue),B3 (green),B4 (red),near infra-red",
        ],
    )
    def test_colours_are_named_loosely(self, tif, names):
        stack = noise(70, 90, 4)
        assert_reads(
            edited(write_raster(tif, stack[[2, 1, 0, 3]]), descriptions=names.split(",")), stack
        )

    def test_colours_that_are_missing(self, tif):
        write_raster(tif, PIXELS)
        assert_reads(edited(tif, descriptions=["B2", "B3", "B4"]))
        assert_reads(edited(tif, descriptions=["Red", "Green", "NIR"]))
        with pytest.raises(SceneError, match=r"described as NIR, Red, Green.*--bands"):
            read(edited(tif, descriptions=["NIR", "Red", "Green"]))
        assert_reads(tif, bands=(1, 2, 3))

    @pytest.mark.parametrize("valid", [VALID, np.ones_like(VALID)])
    def test_alpha_with_no_tag(self, tif, valid):
        stack = np.concatenate([PIXELS, valid[None] * np.uint8(255)])
        assert_reads(write_raster(tif, stack, photometric="minisblack"), PIXELS, valid)
        assert_reads(tif, stack, bands=(1, 2, 3, 4))

    def test_near_infrared_in_a_white_collar_is_not_alpha(self, tif):
        stack = np.full((4, 1200, 1200), 255, dtype="uint8")
        stack[:, :30] = noise(30, 1200, 4)
        assert open_scene(str(write_raster(tif, stack, photometric="minisblack"))).bands.count == 4

    def test_chosen(self, tif):
        stack = noise(70, 90, 8)
        assert_reads(write_raster(tif, stack), stack[[4, 2, 1]], bands=(5, 3, 2))
        with pytest.raises(SceneError, match="has 8 bands, so --bands 9 cannot"):
            read(tif, bands=(9,))

    def test_grey(self, tif):
        assert_reads(write_raster(tif, PIXELS[:1]), PIXELS[:1])

    @pytest.mark.parametrize("driver", ["GTiff", "PNG"])
    def test_palette(self, tif, driver):
        colours = np.random.default_rng(0).integers(0, 256, (256, 3))
        with rasterio.open(tif, "w", driver, 90, 70, 1, dtype="uint8", nodata=0) as file:
            file.write(PIXELS[:1] * VALID)
            file.write_colormap(1, {i: (*rgb, 255) for i, rgb in enumerate(colours.tolist())})
        assert_reads(tif, colours.T[:, PIXELS[0]], VALID)

    def test_near_infrared_tagged_as_alpha_is_data(self, tif):
        stack = noise(70, 90, 4)
        stack[3, :20] = 0  # Water.
        with rasterio.open(write_raster(tif, stack)) as file:
            assert file.colorinterp[3] == ALPHA
        assert_reads(tif, stack)
        assert_reads(tif, stack[:3], bands=(1, 2, 3))

    def test_a_pngs_fourth_band_is_alpha_unless_it_is_named(self, tmp_path):
        stack = np.concatenate([PIXELS, PIXELS[:1] * VALID])
        png = write_raster(tmp_path / "a.png", stack, driver="PNG")
        assert_reads(png, PIXELS, VALID)
        assert_reads(png, stack, bands=(1, 2, 3, 4))


class TestNoData:
    @pytest.mark.parametrize(
        ("bands", "dtype", "white", "nodata"),
        [
            (3, "uint8", 255, None),
            (3, "uint8", 255, 0),
            (1, "uint8", 255, None),
            (5, "uint16", 65535, None),
            (3, "uint16", 4095, None),
            (3, "float32", 255, None),
        ],
    )
    def test_alpha(self, tif, bands, dtype, white, nodata):
        pixels = noise(70, 90, bands)
        stack = np.concatenate([pixels / 255, VALID[None]]) * white
        write_raster(tif, stack.round().astype(dtype), nodata=nodata, photometric="minisblack")
        edited(tif, colorinterp=[ColorInterp.gray, *[OTHER] * (bands - 1), ALPHA])
        assert_reads(tif, pixels, VALID, atol=0.1, value_range=(0, white))

    @pytest.mark.parametrize("internal", [True, False])
    def test_mask(self, tif, internal):
        write_raster(tif, PIXELS)
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal), rasterio.open(tif, "r+") as file:
            file.write_mask(VALID)
        assert tif.with_suffix(".tif.msk").exists() != internal
        assert_reads(tif, PIXELS, VALID)

    @pytest.mark.parametrize("nodata", [0, 255])
    def test_one_band_at_the_no_data_value_still_counts(self, tif, nodata):
        pixels = np.where(VALID, PIXELS, nodata).astype("uint8")
        pixels[2, :10] = nodata
        assert_reads(write_raster(tif, pixels, nodata=nodata), pixels, VALID)

    @pytest.mark.parametrize("fill", [np.nan, -9999, np.finfo("float32").min])
    @pytest.mark.parametrize("marked", [True, False])
    def test_fill_in_any_band_of_floats(self, tif, fill, marked):
        pixels = (PIXELS / 255).astype("float32")
        pixels[1, ~VALID] = fill
        write_raster(tif, pixels, nodata=fill if marked else None)
        assert_reads(tif, PIXELS, VALID, value_range=(0, 1))

    def test_a_transparent_colour(self, tif):
        pixels = np.where(VALID, PIXELS, np.uint8([255, 0, 255])[:, None, None])
        pixels[:, :5, :5] = 255
        with rasterio.open(write_raster(tif, pixels), "r+") as file:
            file.update_tags(NODATA_VALUES="255 0 255")
        rasterio.shutil.copy(tif, tif.with_suffix(".png"), driver="PNG")
        assert_reads(tif, pixels, VALID)
        assert_reads(tif.with_suffix(".png"), pixels, VALID)


@pytest.mark.parametrize(("dtype", "driver"), [("uint8", "PNG"), ("uint16", "GTiff")])
def test_rows_too_wide_for_the_cache_are_decoded_once(tif, monkeypatch, dtype, driver):
    pixels = noise(300, 16_000).astype(dtype)
    pixels[:, 100:150, 40:60] = 0
    scene = open_scene(str(write_raster(tif, pixels, driver=driver, nodata=0)))
    boxes = [Box(left, top, left + 90, top + 170) for top in (0, 130) for left in (0, 15_910)]
    expected = [read_window(scene, box) for box in boxes]

    monkeypatch.setattr(reader, "CACHE_BYTES", 2**20)
    for box, (values, valid) in zip(boxes, expected, strict=True):
        found, found_valid = read_window(scene, box)
        assert np.array_equal(found, values)
        assert np.array_equal(found_valid, valid)
    monkeypatch.delattr(reader, "open_raster")  # The file is no longer within reach.
    assert np.array_equal(read_window(scene, boxes[0])[0], expected[0][0])


@pytest.mark.parametrize("other_files", [0, 1001])
def test_side_files_are_read_in_a_folder_of_any_size(tif, other_files):
    for number in range(other_files):
        tif.with_name(f"{number}.txt").touch()
    write_raster(tif, PIXELS, None, None)
    assert open_scene(str(tif)).is_lone_tiff
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(tif, "r+") as file:
        file.write_mask(VALID)
    tif.with_suffix(".tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    assert open_scene(str(tif)).transform[:6] == (2, 0, 100, 0, -2, 200)
    assert_reads(tif, PIXELS, VALID)


def test_decoding_on_several_threads_gives_the_same_pixels_and_errors(tif):
    pixels, box = noise(600, 600), Box(0, 0, 500, 500)
    write_raster(tif, pixels, tiled=True, compress="deflate")
    with handles.decoding_on(4):
        assert np.array_equal(read_window(open_scene(str(tif)), box)[0], pixels[:, :500, :500])
        with tif.open("r+b") as file:
            file.seek(100_000)
            file.write(bytes(200_000))
        with pytest.raises(SceneError, match="cannot be read"):
            read_window(open_scene(str(tif)), box)


@pytest.mark.parametrize("bands", [(1, 2, 3, 2), (3, 3, 3)])
def test_a_band_that_is_used_twice_decodes_whole_on_several_threads(tif, bands):
    pixels = noise(700, 700)
    write_raster(tif, pixels, compress="deflate", interleave="band")
    scene = open_scene(str(tif))
    scene = replace(scene, bands=replace(scene.bands, indexes=bands))
    for _ in range(30):  # The fault is a race, and only in blocks that are not yet cached.
        handles.close_all()
        with handles.decoding_on(4):
            found, _ = read_window(scene, Box(0, 0, 512, 512))
        assert np.array_equal(found, pixels[np.subtract(bands, 1), :512, :512])


def test_a_failure_leaves_no_raster_for_the_garbage_collector_to_close(tmp_path, monkeypatch):
    path, closed = str(write_raster(tmp_path / "a.tif", noise(8, 8))), []
    monkeypatch.setattr(handles, "_close", lambda dataset, _: closed.append(dataset))
    with pytest.raises(SceneError), handles.open_raster(path, "a.tif", None) as dataset:
        raise rasterio.RasterioIOError
    assert closed == [dataset]


def test_a_vrt_with_a_missing_source_never_reads_as_black(tmp_path):
    for name in "ab":
        source = write_raster(tmp_path / f"{name}.tif", noise(64, 64))
        rasterio.shutil.copy(source, tmp_path / f"{name}.vrt", driver="VRT")
    whole, broken = (open_scene(str(tmp_path / f"{name}.vrt")) for name in "ab")
    source.unlink()
    read_window(whole, Box(0, 0, 64, 64))  # While a VRT is open, GDAL remembers failed sources.
    for _ in range(3):
        with pytest.raises(SceneError, match="cannot be read"):
            read_window(broken, Box(0, 0, 64, 64))
    handles.close_all()
