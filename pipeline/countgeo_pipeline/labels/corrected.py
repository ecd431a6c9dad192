"""Using the points of an `infer` output as labels, after a user has corrected them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import shapely
from affine import Affine
from rasterio.features import shapes as outlines_of

from countgeo_pipeline.arrays import Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.geometry.shapes import repaired, transform_shapes
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.labels.annotations import Annotations
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.pairing import pair_names
from countgeo_pipeline.labels.placing import NoLabelsError, Placer
from countgeo_pipeline.output.reader import Output, shapes_of
from countgeo_pipeline.tiling.count_map import CELL_PX, valid_fractions


def load_corrected(
    scenes: list[Scene], output: Output, chosen: Fields | None
) -> list[LabelledArea]:
    """The output's points on each scene, labelling only the area that was counted.

    `chosen` limits that area to the regions that the user has checked.
    """
    done = {row.name: index for index, row in enumerate(output.scenes) if row.is_done}
    rows = [
        done.get(name or "") for name in pair_names([row.name for row in output.scenes], scenes)
    ]
    groups = [None if row is None else output.scenes[row].group for row in rows]
    annotations, placer, labelled = dict(_points_by_group(output, groups)), Placer(), []
    regions = _counted_regions(output, scenes, groups)
    for scene, row, group, region in zip(scenes, rows, groups, regions, strict=True):
        if row is None or group is None or not region.area:
            continue
        region -= _covered_by_later(output, row, done.values(), scene)
        dots = scene.to_pixels(annotations[group].xy, output.crs)
        dots = placer.place(
            Annotations(dots[scene.contains(dots)], "pixels"), scene, output.path
        ).xy
        item = LabelledArea(scene, scene.frame, dots).within(region)
        if chosen:
            shapes = chosen.near(scene.footprint(scene.crs), scene.crs)[1]
            item = item.within(shapely.union_all(scene.shapes_to_pixels(shapes, scene.crs)))
        labelled += [item] if item.region.area > 0 else []
    placer.report()
    if not labelled:
        within = " within --regions" if chosen else ""
        raise NoLabelsError(
            f"{output.path} counted no area{within} on any of the images, such as "
            f"{scenes[0].name}. Give the scenes that it lists, under the same file names."
        )
    return labelled


def _covered_by_later(
    output: Output, row: int, done: Iterable[int], scene: Scene
) -> shapely.Geometry:
    """The part of a scene, in its pixels, that was counted on a later scene of its mosaic."""
    groups = [scene.group for scene in output.scenes]
    later = output.footprints[[at for at in done if at > row and groups[at] == groups[row]]]
    over = later[shapely.intersects(later, output.footprints[row])]
    return shapely.union_all(scene.shapes_to_pixels(over, output.crs))


def _points_by_group(output: Output, groups: list[str | None]) -> Iterator[tuple[str, Annotations]]:
    """The points of each group, kept apart because repeat flights cover the same area."""
    if not output.settings.rules.blend.pet:
        raise InputError(f"{output.path} has no points. Run infer again without --no-points.")
    batches = [(points.xy, points.mosaics) for points in output.points()]
    xy, mosaics = map(np.concatenate, zip(*batches, strict=True))
    for index, group in enumerate(output.groups):
        if group in groups:
            yield group, Annotations(xy[mosaics == index], "map", output.crs)


def _counted_regions(output: Output, scenes: list[Scene], groups: list[str | None]) -> Shapes:
    """For each scene, the area in its pixels that was counted and lies inside a field."""
    covered: dict[tuple[str, Grid], list[shapely.Polygon]] = defaultdict(list)
    for (mosaic, grid, box), count_map in output.count_maps():
        if mosaic in groups:
            cells = valid_fractions(count_map.kept, CELL_PX) > 0
            # In whole pixels first, so that neighbouring tiles join exactly.
            to_px = Affine.translation(box.left, box.top) @ Affine.scale(CELL_PX)
            found = outlines_of(cells.view(np.uint8), cells, transform=to_px)
            covered[mosaic, grid] += [shapely.geometry.shape(outline) for outline, _ in found]
    on_map = defaultdict(list)
    for (mosaic, grid), pieces in covered.items():
        joined = transform_shapes(grid.transform, np.array([shapely.union_all(pieces)]))
        on_map[mosaic].append((joined, grid.crs))

    fields = _fields(output)
    regions = []
    for scene, group in zip(scenes, groups, strict=True):
        parts = [scene.shapes_to_pixels(*joined)[0] for joined in on_map[group or ""]]
        region = shapely.union_all(parts) & scene.frame
        if fields is not None:
            near = fields.geometries[fields.query(scene.footprint(output.crs))]
            region &= shapely.union_all(scene.shapes_to_pixels(near, output.crs), grid_size=1e-3)
        regions.append(region)
    return np.array(regions)


def _fields(output: Output) -> shapely.STRtree | None:
    if not output.settings.fields_sha256:
        return None
    shapes = np.concatenate([shapes_of(table) for table in output.batches("counts")])
    shapes = repaired(shapely.force_2d(shapes))
    return shapely.STRtree(shapes[shapely.area(shapes) > 0])
