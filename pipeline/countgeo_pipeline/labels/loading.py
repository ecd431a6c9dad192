"""Joining scenes, label files and regions into labelled areas."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import Fields, find_column
from countgeo_pipeline.geometry.crs import crs_name
from countgeo_pipeline.imagery.handles import open_raster
from countgeo_pipeline.imagery.remote import display_name
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.labels.annotations import Annotations, ImageCounts
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.completeness import (
    FEW_SCENES,
    Unlabelled,
    dotted_regions,
    labelled_region,
)
from countgeo_pipeline.labels.corrected import load_corrected
from countgeo_pipeline.labels.formats import COWC_RESOLUTION_M, VECTOR_SUFFIXES, read_label_file
from countgeo_pipeline.labels.pairing import is_cowc_mask, pair_files, pair_names
from countgeo_pipeline.labels.placing import Placer
from countgeo_pipeline.output.reader import Output
from countgeo_pipeline.tiling.survey import list_failures

log = logging.getLogger("countgeo")

Found = tuple[Path, Annotations | float]
"""A scene's label file, with either its labels in that scene's pixels or its count."""


@dataclass(kw_only=True)
class LabelOptions:
    """How to read labels. Each is the command-line option of its name, and `classes` is --class."""

    regions: str | Path | None = None
    unlabelled: Unlabelled | None = None
    classes: Sequence[str] = ()
    labels_crs: str | None = None
    labels_layer: str | None = None
    count_column: str | None = None

    def __post_init__(self) -> None:
        if self.unlabelled not in (None, "empty", "unknown"):
            raise InputError(f"--unlabelled is empty or unknown, not {self.unlabelled!r}.")
        if isinstance(self.classes, str):
            self.classes = [self.classes]


def load_labels(
    scenes: list[Scene], path: Path | None, options: LabelOptions, regions: Fields | None = None
) -> list[LabelledArea]:
    """Read one label file, a folder of them, or with no path, the files beside the scenes.

    `regions` holds the polygons of the file that `options.regions` names.
    """
    if path and not path.exists():
        raise InputError(
            f"{display_name(str(path))} does not exist. Give the path of a local file or folder."
        )
    if regions:
        regions.check_against(scenes)
    if path and options.labels_layer in (None, "points") and Output.find(path):
        if options.classes:
            raise InputError(f"The points of {path} have no classes. Leave --class out.")
        return load_corrected(scenes, Output.open(path), regions)
    found = _Finder(options).find(scenes, path)
    if not any(found):
        where = f"{path} has no labels for" if path else "No label file lies beside"
        raise InputError(
            f"{where} any of the images, such as {scenes[0].name}. Pass --labels with one file for "
            "them all, or a folder with a file named after each."
        )
    if len({isinstance(labels[1], float) for labels in found if labels}) > 1:
        raise InputError(
            "The labels mix counts with dots. Train on one, then add the other with --init."
        )
    missing = [scene for scene, labels in zip(scenes, found, strict=True) if labels is None]
    if missing and not (options.unlabelled or regions):
        raise InputError(
            f"{len(missing)} of the {len(scenes)} images have no labels, such as "
            f"{missing[0].name}. Pass --unlabelled empty if they hold no objects, or --unlabelled "
            "unknown to skip them."
        )
    counts_only = any(labels and isinstance(labels[1], float) for labels in found)
    if options.unlabelled == "empty" or (regions and not options.unlabelled):
        nothing = 0.0 if counts_only else Annotations(np.empty((0, 2)), "pixels")
        found = [labels or (Path(), nothing) for labels in found]
    skips = bool(missing) and len(scenes) > FEW_SCENES
    labelled = [
        _label(scene, *labels, options, regions, skips)
        for scene, labels in zip(scenes, found, strict=True)
        if labels
    ]
    labelled = [item for item in labelled if not np.isnan(item.count)]
    if counts_only and not labelled:
        raise InputError(f"Every count in {path} for these images is blank.")
    if not (labelled := [item for item in labelled if item.region.area > 0]):
        raise InputError("No image that has labels lies in a polygon of --regions. Check both.")
    return labelled


def load_field_counts(scenes: list[Scene], fields: Fields, column: str) -> list[LabelledArea]:
    """One labelled region for each field that has a count and lies wholly on a scene."""
    fields.check_against(scenes)
    values = find_column(fields.stored.attributes, column, fields.path).to_pylist()
    try:
        counts = np.array([np.nan if v in (None, "", "NA") else float(v) for v in values])
    except (TypeError, ValueError) as error:
        raise InputError(f"{fields.path}: {column} must hold numbers ({error}).") from None
    _check_counts(counts[~np.isnan(counts)], fields.path)
    labelled, used = [], set()
    for scene in scenes:
        rows, shapes = fields.near(scene.footprint(scene.crs), scene.crs)
        for row, shape in zip(rows, scene.shapes_to_pixels(shapes, scene.crs), strict=True):
            region = shape & scene.frame
            if not np.isnan(counts[row]) and region.area > 0.99 * shape.area:
                labelled.append(LabelledArea(scene, region, total=float(counts[row])))
                used.add(row)
    if not labelled:
        raise InputError(
            f"No field in {fields.path} both has a {column} and lies wholly on a scene."
        )
    if unused := int((~np.isnan(counts)).sum()) - len(used):
        log.warning("Left out %d counted fields that lie wholly on no one scene.", unused)
    return labelled


class _Finder:
    def __init__(self, options: LabelOptions) -> None:
        self.options = options
        self.placer = Placer()
        self.classes_seen: set[str] = set()

    def find(self, scenes: list[Scene], path: Path | None) -> list[Found | None]:
        if path and (path.is_file() or path.suffix.lower() == ".gdb"):
            found = self._from_file(path, scenes)
        else:
            found = self._from_files(pair_files(path, scenes), scenes)
        if unknown := {name.lower() for name in self.options.classes} - self.classes_seen:
            seen = ", ".join(sorted(self.classes_seen)[:20]) or "none"
            raise InputError(
                f"No label has the class {unknown.pop()!r}. Their classes are: {seen}."
            )
        if len(self.classes_seen) > 1 and not self.options.classes:
            seen = ", ".join(sorted(self.classes_seen)[:20])
            log.info("Labels of every class count alike: %s. Choose some with --class.", seen)
        self.placer.report()
        return found

    def _from_files(self, paths: list[Path | None], scenes: list[Scene]) -> list[Found | None]:
        found, failures = [], []
        for path, scene in zip(paths, scenes, strict=True):
            try:
                found.append(self._from_file(path, [scene])[0] if path else None)
            except InputError as error:
                failures.append(error)
        if len(failures) > 1:
            raise InputError(
                f"{len(failures)} label files cannot be used.{list_failures(failures)}"
            )
        if failures:
            raise failures[0]
        return found

    def _from_file(self, path: Path, scenes: list[Scene]) -> list[Found | None]:
        annotations = read_label_file(path, scenes[0], self.options.labels_layer)
        if isinstance(annotations, ImageCounts):
            _check_counts(annotations.counts, path)
            counts = dict(
                zip(annotations.images.tolist(), annotations.counts.tolist(), strict=True)
            )
            if len(counts) < len(annotations.images):
                raise InputError(f"{path} counts an image more than once. Keep one row for each.")
            return [(path, counts[name]) if name else None for name in pair_names(counts, scenes)]

        annotations = self._chosen(annotations)
        if annotations.images is not None and annotations.listed:
            rows = defaultdict(list)
            for row, image in enumerate(annotations.images.tolist()):
                rows[image].append(row)
            return [
                (path, self.placer.place(annotations[np.array(rows[name], int)], scene, path, name))
                if name
                else None
                for name, scene in zip(pair_names(annotations.listed, scenes), scenes, strict=True)
            ]
        if len(scenes) == 1 and (annotations.space != "map" or not len(annotations.xy)):
            return [(path, self.placer.place(annotations, scenes[0], path))]
        if annotations.space == "pixels" or (len(scenes) > 1 and not all(s.crs for s in scenes)):
            raise InputError(
                f"{path} does not say which of the {len(scenes)} images each label is on. Add an "
                "image column, or pass a folder with a file named after each image."
            )
        shares = self.placer.spread(replace(annotations, space="map"), scenes, path)
        return [(path, share) if len(share.xy) else None for share in shares]

    def _chosen(self, annotations: Annotations) -> Annotations:
        if self.options.labels_crs and annotations.space != "pixels":
            annotations = replace(annotations, space="map", crs=crs_name(self.options.labels_crs))
        classes = np.char.lower(
            np.full(len(annotations.xy), "") if annotations.classes is None else annotations.classes
        )
        self.classes_seen |= set(classes.tolist()) - {""}
        if not self.options.classes:
            return annotations
        return annotations[np.isin(classes, [name.lower() for name in self.options.classes])]


def _label(
    scene: Scene,
    path: Path,
    labels: Annotations | float,
    options: LabelOptions,
    regions: Fields | None,
    skips: bool,
) -> LabelledArea:
    if not isinstance(labels, Annotations):
        return LabelledArea(scene, scene.frame, total=labels)
    if len(labels.xy) and not scene.crs and path.suffix.lower() not in VECTOR_SUFFIXES:
        _check_upright(scene)
    if is_cowc_mask(path) and not scene.pixel_m:
        scene = replace(scene, pixel_m=(COWC_RESOLUTION_M, COWC_RESOLUTION_M))
    has_sizes = labels.sizes is not None and len(labels.sizes)
    labelled = LabelledArea(
        scene,
        scene.frame,
        labels.xy,
        size_px=float(np.median(labels.sizes)) if has_sizes else None,  # type: ignore[arg-type]
        negatives=np.empty((0, 2)) if labels.negatives is None else labels.negatives,
        vouched=is_cowc_mask(path),
    )
    if regions:
        shapes = regions.near(scene.footprint(scene.crs), scene.crs)[1]
        return dotted_regions(
            labelled, scene.shapes_to_pixels(shapes, scene.crs), options.unlabelled
        )
    if labelled.vouched or options.unlabelled == "empty":
        return labelled
    return labelled.within(labelled_region(labelled, options.unlabelled, skips))


def _check_upright(scene: Scene) -> None:
    with open_raster(scene.source, scene.name, scene.version) as dataset:
        orientation = dataset.tags().get("EXIF_Orientation", "1")
    if orientation not in ("0", "1"):
        raise InputError(
            f"{scene.name} has the EXIF orientation {orientation}, which some labelling tools "
            "apply and some do not. If yours did, turn its pixels, as with mogrify -auto-orient. "
            "If not, remove the tag."
        )


def _check_counts(counts: np.ndarray, path: Path) -> None:
    if (counts < 0).any() or np.isinf(counts).any():
        raise InputError(
            f"{path} has a count of {np.nanmin(counts):g}. Leave unknown counts blank."
        )
