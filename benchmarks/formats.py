"""Does the way that a scene was saved change its counts, or the time that they take?"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import pyogrio
import rasterio
import rasterio.shutil
from affine import Affine
from rasterio import warp
from rasterio.enums import ColorInterp, Resampling

import countgeo
from benchmarks.measure import COUNTGEO, measure, median_of
from benchmarks.tree_scene import CRS, TILED, TRANSFORM, build_fields, build_scene

WORK = Path(__file__).parent / "work"
SAME_PIXELS, RESAMPLED_OR_LOSSY = 0.005, 0.02
ALL_BANDS = (1, 2, 3, 4)


@dataclass(frozen=True)
class Way:
    name: str
    save: Callable[[Path], object]
    """Writes the scene into an empty folder."""
    limit: float = SAME_PIXELS
    options: tuple[tuple[str, object], ...] = ()


def write(
    path: Path, pixels: np.ndarray, transform: Affine = TRANSFORM, crs: str = CRS, **profile: object
) -> Path:
    count, height, width = pixels.shape
    shape = {"count": count, "height": height, "width": width, "dtype": pixels.dtype}
    with rasterio.open(path, "w", crs=crs, transform=transform, **shape, **profile) as file:
        file.write(pixels)
    return path


def write_blue_first(path: Path, pixels: np.ndarray) -> None:
    with rasterio.open(write(path, pixels[[2, 1, 0, 3]], photometric="minisblack"), "r+") as file:
        file.colorinterp = [ColorInterp[name] for name in ("blue", "green", "red", "undefined")]


def write_quarters(folder: Path, pixels: np.ndarray, overlap_px: int) -> None:
    line = pixels.shape[1] // 2 + 37
    for top, bottom in ((0, line + overlap_px), (line, None)):
        for left, right in ((0, line + overlap_px), (line, None)):
            corner = TRANSFORM @ Affine.translation(left, top)
            write(folder / f"{top}-{left}.tif", pixels[:, top:bottom, left:right], corner)


def write_warped(
    path: Path, pixels: np.ndarray, crs: str, finer: float = 1, turn: float = 0
) -> None:
    """The scene on another grid, as gdalwarp would put it there."""
    side = pixels.shape[1]
    bounds = rasterio.transform.array_bounds(side, side, TRANSFORM)
    transform, width, height = warp.calculate_default_transform(CRS, crs, side, side, *bounds)
    room = 1.5 if turn else 1
    transform @= Affine.rotation(turn, (width / 2, height / 2))
    transform @= Affine.translation(width * (1 - room) / 2, height * (1 - room) / 2)
    transform @= Affine.scale(1 / finer)
    warped = np.zeros((4, round(height * room * finer), round(width * room * finer)), np.uint8)
    grids = {"src_transform": TRANSFORM, "src_crs": CRS, "dst_transform": transform, "dst_crs": crs}
    warp.reproject(pixels, warped, resampling=Resampling.lanczos, **grids)
    write(path, warped, transform, crs, nodata=0)


def ways(plain: Path) -> list[Way]:
    with rasterio.open(plain) as file:
        pixels = file.read()
    deep, copy = pixels.astype(np.uint16), rasterio.shutil.copy
    twelve_bits = (pixels * (4095 / 255)).round().astype(np.uint16)
    south_up = TRANSFORM @ Affine.translation(0, pixels.shape[1]) @ Affine.scale(1, -1)
    in_feet = "+proj=utm +zone=11 +datum=NAD83 +units=ft"
    feet = Affine.scale(1 / 0.3048) @ TRANSFORM
    # Like a copy with no georeferencing, this meets the network's cells in another phase. What it
    # changes is the model's own doubt, which every reprojected scene has too.
    other_origin = "+proj=tmerc +lon_0=-117 +k=0.9996 +x_0=500001.8 +y_0=3 +datum=NAD83"
    moved = Affine.translation(1.8, 3) @ TRANSFORM
    doubled = pixels.repeat(2, axis=1).repeat(2, axis=2)
    jpeg = {"compress": "jpeg", "jpeg_quality": 95, "photometric": "minisblack"}
    named_bands = (("bands", ALL_BANDS),)
    lossy = RESAMPLED_OR_LOSSY
    return [
        Way("striped, near-infrared tagged as alpha", lambda d: write(d / "a.tif", pixels)),
        Way("COG", lambda d: copy(plain, d / "a.tif", driver="COG")),
        Way("BigTIFF", lambda d: write(d / "a.tif", pixels, bigtiff="yes", interleave="band")),
        Way("VRT", lambda d: copy(plain, d / "a.vrt", driver="VRT")),
        Way("PNG", lambda d: write(d / "a.png", pixels, worldfile=True), options=named_bands),
        Way("16 bits", lambda d: write(d / "a.tif", deep * 257)),
        Way("12 bits, by metadata", lambda d: write(d / "a.tif", twelve_bits, nbits=12)),
        Way(
            "float",
            lambda d: write(d / "a.tif", pixels / np.float32(255)),
            options=(("value_range", (0, 1)),),
        ),
        Way("blue first", lambda d: write_blue_first(d / "a.tif", pixels)),
        Way("south-up", lambda d: write(d / "a.tif", pixels[:, ::-1], south_up)),
        Way("in feet", lambda d: write(d / "a.tif", pixels, feet, in_feet)),
        Way("on a shifted grid", lambda d: write(d / "a.tif", pixels, moved, other_origin)),
        Way("cut into four", lambda d: write_quarters(d, pixels, 0)),
        Way("cut into four that overlap", lambda d: write_quarters(d, pixels, 100)),
        Way(
            "each pixel as four",
            lambda d: write(d / "a.tif", doubled, TRANSFORM @ Affine.scale(0.5)),
        ),
        Way("JPEG-compressed", lambda d: write(d / "a.tif", pixels, **TILED | jpeg), lossy),
        Way("1.5 times finer", lambda d: write_warped(d / "a.tif", pixels, CRS, 1.5), lossy),
        Way("Web Mercator", lambda d: write_warped(d / "a.tif", pixels, "EPSG:3857"), lossy),
        Way("degrees", lambda d: write_warped(d / "a.tif", pixels, "EPSG:4326"), lossy),
        Way("the next UTM zone", lambda d: write_warped(d / "a.tif", pixels, "EPSG:26910"), lossy),
        Way("rotated", lambda d: write_warped(d / "a.tif", pixels, CRS, turn=20), lossy),
    ]


def compare_counts(data: Path, model: Path, side_px: int, fields: int) -> None:
    plain = build_scene(data, WORK / f"trees-{side_px}.tif", side_px)
    plots = build_fields(WORK / f"fields-{fields}-{side_px}.gpkg", fields, side_px)
    columns, folder = ["count", "gsp_count", "point_count"], WORK / "formats"

    def counts(scenes: Path, **options: object) -> np.ndarray:
        out = WORK / "formats.gpkg"
        countgeo.infer(scenes, out, model=model, fields=plots, overwrite=True, **options)
        return pyogrio.read_dataframe(out, layer="counts")[columns].to_numpy(float)

    expected = counts(plain)
    click.echo(f"{expected[:, 0].sum():,.0f} objects in {len(expected)} fields. Differences:\n")
    click.echo(f"| Saved as | {' | '.join(columns)} | total | limit |\n{'|---' * 6}|")
    for way in ways(plain):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        way.save(folder)
        errors = (counts(folder, **dict(way.options)) - expected) / expected.sum(axis=0)
        shares = np.abs(errors).sum(axis=0)
        verdict = f"{way.limit:.1%}" + ("" if shares[0] <= way.limit else ", missed")
        cells = [way.name, *(f"{s:.2%}" for s in shares), f"{errors[:, 0].sum():+z.2%}", verdict]
        click.echo(f"| {' | '.join(cells)} |")


def compare_times(data: Path, model: Path, side_px: int, repeats: int) -> None:
    tiled = build_scene(data, WORK / f"trees-{side_px}.tif", side_px)
    plots = build_fields(WORK / f"fields-2000-{side_px}.gpkg", 2000, side_px)
    striped = {"driver": "GTiff", "compress": "deflate", "bigtiff": "if_safer"}
    scenes = {
        "tiled TIFF": tiled,
        "striped TIFF": saved_as(tiled, tiled.with_suffix(".striped.tif"), **striped),
        "PNG": saved_as(tiled, tiled.with_suffix(".png"), driver="PNG", zlevel=1),
    }
    options = ["--model", model, "--fields", plots, "--bands", "1,2,3,4", "--scene-crs", CRS]
    options += ["--out", WORK / "formats.gpkg", "--overwrite"]
    runs = {
        kind: median_of(repeats, lambda path=path: measure([*COUNTGEO, "infer", path, *options]))
        for kind, path in scenes.items()
    }
    for kind, run in runs.items():
        click.echo(f"{kind}: {run}, {run.seconds / runs['tiled TIFF'].seconds:.2f} times the tiled")


def saved_as(scene: Path, path: Path, **profile: object) -> Path:
    if not path.exists():
        with rasterio.Env(GDAL_CACHEMAX=2**28):
            rasterio.shutil.copy(scene, path, **profile)
    return path


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", required=True, type=Path, help="A model of the four-band tree data.")
@click.option("--part", type=click.Choice(["counts", "times"]), help="Run only this part.")
@click.option("--counts-side", default=2048, show_default=True, metavar="PX")
@click.option("--counts-fields", default=16, show_default=True, metavar="N")
@click.option("--times-side", default=18_000, show_default=True, metavar="PX")
@click.option("--repeats", default=1, show_default=True, help="Runs for each time.")
def main(
    data: Path,
    model: Path,
    part: str | None,
    counts_side: int,
    counts_fields: int,
    times_side: int,
    repeats: int,
) -> None:
    """Count one scene, made of the tree tiles in DATA, saved in many ways."""
    if part != "times":
        compare_counts(data, model, counts_side, counts_fields)
    if part != "counts":
        compare_times(data, model, times_side, repeats)


if __name__ == "__main__":
    main()
