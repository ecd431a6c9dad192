"""Combining several files or folders of labels, so that each object is labelled once."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely

from countgeo_pipeline.arrays import Ints, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.labels.area import LabelledArea, rows_inside
from countgeo_pipeline.labels.completeness import (
    dotted_parts,
    holding_dots,
    labelled_parts,
    within_regions,
)
from countgeo_pipeline.labels.loading import (
    COUNT_COLUMN_FAULT,
    MIXED_FAULT,
    Source,
    check_classes,
    check_missing,
    read_source,
)
from countgeo_pipeline.labels.options import LabelOptions, SharedLabelOptions, Unlabelled
from countgeo_pipeline.labels.placing import NoLabelsError
from countgeo_pipeline.labels.repeats import replaced_dots

_ONE_FOR_EACH = (
    "Give one --regions for each --labels, in the same order, with the polygons that were dotted "
    "or checked in it, or none if it needs none."
)

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Given:
    """One --labels, and the options that go with it."""

    path: Path
    options: LabelOptions
    regions: Fields | None
    owns_regions: bool
    """Whether the regions were given for these labels alone, and not once for all."""


@dataclass(frozen=True, eq=False)
class _Layer:
    given: Given
    source: Source
    polygons: Fields | None
    """The regions or, without those, the fields."""

    @property
    def is_output(self) -> bool:
        return self.source.kind == "corrected points"

    @property
    def shares_regions(self) -> bool:
        return self.given.regions is not None and not self.given.owns_regions

    def polygons_on(self, scene: Scene) -> Shapes:
        """The polygons in a scene's pixels, or its whole frame if there are none."""
        if not self.polygons:
            return np.array([scene.frame])
        on_map = self.polygons.near(scene.footprint(scene.crs), scene.crs)[1]
        return scene.shapes_to_pixels(on_map, scene.crs)


@dataclass(frozen=True)
class _Merged:
    """All the dots on a whole scene."""

    area: LabelledArea
    origins: Ints
    """The index of each dot's layer."""
    layers: set[int]
    """The indexes of the layers that label the scene."""


def combine_labels(
    scenes: list[Scene],
    given: list[Given],
    options: SharedLabelOptions,
    fields: Fields | None,
    whole_fields: bool,
) -> list[LabelledArea]:
    """Like `load_labels`, for several sources. A later one wins where it is complete."""
    layers = _read(scenes, given, options, fields, whole_fields)
    labelled = {area.scene.name for layer in layers for area in layer.source.areas}
    missing = [scene for scene in scenes if scene.name not in labelled]
    if any(not (layer.polygons or layer.is_output) for layer in layers):
        other_image = max(layer.source.other_image for layer in layers)
        check_missing(missing, scenes, options.unlabelled, other_image)
    if layers[0].source.areas[0].total is not None:
        return _combine_counts(layers, missing if options.unlabelled == "empty" else [])
    if options.count_column:
        raise InputError(COUNT_COLUMN_FAULT)
    merged = _merge_dots(scenes, layers)
    regions = _complete_regions(merged, layers, options.unlabelled, len(missing))
    areas = [item.area.within(shapely.union_all(regions[name])) for name, item in merged.items()]
    if not (areas := [area for area in areas if area.region.area > 0]):
        raise InputError("No image that has labels lies in a polygon of --regions or --fields.")
    if len(areas) < len(scenes):
        log.info("Left out %d images that have no labelled area.", len(scenes) - len(areas))
    return areas


def _read(
    scenes: list[Scene],
    given: list[Given],
    options: SharedLabelOptions,
    fields: Fields | None,
    whole_fields: bool,
) -> list[_Layer]:
    """Read each source. Some may be for other images, such as those of --val, but not all."""
    layers, unused = [], []
    classes: set[str] = set()
    for item in given:
        try:
            if item.regions and item.owns_regions:
                _check_on_scenes(item.regions, scenes)
            source = read_source(
                scenes, item.path, item.options, item.regions, fields, whole_fields, classes
            )
            layers.append(_Layer(item, source, item.regions or fields))
        except NoLabelsError as error:
            unused.append((item.path, error))
    if not layers:
        raise InputError("\n".join(str(error) for _, error in unused))
    for path, cause in unused:
        log.warning("%s is not used on these images. %s", path, cause)
    if len({layer.source.areas[0].total is None for layer in layers}) > 1:
        raise InputError(MIXED_FAULT)
    if any(layer.source.kind in ("dots", "image counts") for layer in layers):
        check_classes(options.classes, classes)
    return layers


def _check_on_scenes(regions: Fields, scenes: list[Scene]) -> None:
    near = (regions.near(scene.footprint(scene.crs), scene.crs)[0] for scene in scenes)
    if regions.crs and not any(len(rows) for rows in near):
        raise NoLabelsError(f"No polygon in {regions.path} lies on any scene.")


def _combine_counts(layers: list[_Layer], empty: list[Scene]) -> list[LabelledArea]:
    """The last count that is not blank, for each image or field."""
    counted: dict[tuple[str, bytes], LabelledArea] = {}
    for layer in layers:
        known = [area for area in layer.source.areas if not np.isnan(area.count)]
        later = {(area.scene.name, area.region.wkb): area for area in known}
        if replaced := len(later.keys() & counted.keys()):
            log.warning("%s replaces %d earlier counts.", layer.given.path, replaced)
        counted |= later
    if not counted:
        raise InputError("Every count in --labels for these images is blank.")
    areas = list(counted.values())
    if layers[0].source.kind == "image counts":
        areas += [LabelledArea(scene, scene.frame, total=0.0) for scene in empty]
    return sorted(areas, key=lambda area: area.scene.name)


def _merge_dots(scenes: list[Scene], layers: list[_Layer]) -> dict[str, _Merged]:
    """Lay each source's dots over the earlier ones, and account for every dot that is dropped."""
    pieces: dict[str, dict[int, LabelledArea]] = defaultdict(dict)
    inside: Counter[int] = Counter()
    for at, layer in enumerate(layers):
        for area in layer.source.areas:
            if layer.polygons and not layer.is_output:
                area = area.within(shapely.union_all(layer.polygons_on(area.scene)))
            pieces[area.scene.name][at] = area
            inside[at] += len(area.dots)
    merged = {scene.name: _merge_scene(scene, pieces[scene.name], layers) for scene in scenes}
    kept = np.bincount(np.concatenate([m.origins for m in merged.values()]), minlength=len(layers))
    is_unclear = any(layer.is_output and layer.shares_regions for layer in layers)
    for at, layer in enumerate(layers):
        path, total = layer.given.path, sum(len(area.dots) for area in layer.source.areas)
        if layer.given.regions and total and not inside[at]:
            raise InputError(
                f"No label in {path} lies in {layer.given.regions.path}. {_ONE_FOR_EACH}"
            )
        if is_unclear and total and not kept[at]:
            raise InputError(
                f"Other labels cover all that {path} has in --regions, and nothing says which "
                f"points of an infer output were checked. {_ONE_FOR_EACH}"
            )
        if layer.polygons and (outside := total - inside[at]):
            log.warning("Left out %d labels of %s outside %s.", outside, path, layer.polygons.path)
        if replaced := inside[at] - kept[at]:
            log.warning(
                "%d of the %d labels in %s give way to other --labels of the same area.%s",
                *(replaced, total, path, "" if layer.given.owns_regions else f" {_ONE_FOR_EACH}"),
            )
    return merged


def _merge_scene(scene: Scene, pieces: dict[int, LabelledArea], layers: list[_Layer]) -> _Merged:
    whole, origins = LabelledArea(scene, scene.frame), np.empty(0, int)
    drawn = np.vstack(
        [whole.dots, *(p.dots for at, p in pieces.items() if not layers[at].is_output)]
    )
    for at, piece in pieces.items():
        layer = layers[at]
        polygons = layer.polygons_on(scene)
        if layer.is_output and layer.shares_regions:
            # An output has points in every polygon, so they say nothing of which were checked.
            dotted = shapely.union_all(polygons[holding_dots(polygons, drawn)])
            piece = piece.within(piece.region - dotted)
        kept = np.ones(len(origins), bool)
        if layer.is_output or piece.vouched:
            kept[rows_inside(whole.dots, piece.region)] = False
        elif layer.given.regions and layer.given.owns_regions:
            dotted = shapely.union_all(polygons[holding_dots(polygons, piece.dots)])
            kept[rows_inside(whole.dots, dotted)] = False
        else:
            kept = ~replaced_dots(whole.dots, piece, polygons)
        origins = np.concatenate([origins[kept], np.full(len(piece.dots), at)])
        whole = replace(
            whole,
            scene=whole.scene if whole.scene.pixel_m else piece.scene,  # COWC states a resolution.
            dots=np.vstack([whole.dots[kept], piece.dots]),
            size_px=piece.size_px or whole.size_px,
            negatives=np.vstack([whole.negatives, piece.negatives]),
            vouched=whole.vouched or piece.vouched,
        )
    return _Merged(whole, origins, set(pieces))


def _complete_regions(
    merged: dict[str, _Merged], layers: list[_Layer], unlabelled: Unlabelled | None, skipped: int
) -> dict[str, list[shapely.Geometry]]:
    """For each scene, the areas in which the merged dots are complete. Asks if that is in doubt.

    The sources that have the same polygons, or none, are checked as one.
    """
    regions: dict[str, list[shapely.Geometry]] = defaultdict(list)
    groups: dict[int, list[int]] = defaultdict(list)
    for at, layer in enumerate(layers):
        if layer.is_output:
            for area in layer.source.areas:
                regions[area.scene.name].append(area.region)
        else:
            groups[id(layer.polygons)].append(at)
    # Sources with no regions come last, and answer only for what the others leave.
    for group in sorted(groups.values(), key=lambda group: not layers[group[0]].given.regions):
        layer, areas, other_dots = layers[group[0]], [], {}
        for name, item in merged.items():
            if item.layers.intersection(group) or not (item.layers or unlabelled == "unknown"):
                ours = np.isin(item.origins, group)
                areas.append(replace(item.area, dots=item.area.dots[ours]))
                other_dots[name] = item.area.dots[~ours]
        if layer.polygons:
            areas = within_regions(areas, layer.polygons, unlabelled, other_dots)
            areas = areas if layer.given.regions else dotted_parts(areas, unlabelled)
        else:
            by_image = all(layers[at].source.by_image for at in group)
            areas = labelled_parts(_rest(areas, regions, unlabelled), unlabelled, skipped, by_image)
        for area in areas:
            regions[area.scene.name].append(area.region)
    return regions


def _rest(
    areas: list[LabelledArea],
    taken: dict[str, list[shapely.Geometry]],
    unlabelled: Unlabelled | None,
) -> list[LabelledArea]:
    """Each image without the parts that are `taken`. What is left is unknown if it has no dots."""
    parts = []
    for area in areas:
        if others := taken[area.scene.name]:
            area = area.within(area.region - shapely.union_all(others))
        if area.region.area > 0 and (len(area.dots) or not others or unlabelled == "empty"):
            parts.append(area)
    return parts
