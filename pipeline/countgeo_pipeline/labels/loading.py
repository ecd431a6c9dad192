"""Joining scenes, label files and regions into labelled areas."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.fields.tables import TABLE_SUFFIXES
from countgeo_pipeline.geometry.crs import crs_name
from countgeo_pipeline.imagery.handles import open_raster
from countgeo_pipeline.imagery.remote import display_name
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.labels.annotations import Annotations, Counts
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.by_field import join_field_counts, load_field_counts
from countgeo_pipeline.labels.completeness import dotted_parts, labelled_parts, within_regions
from countgeo_pipeline.labels.corrected import load_corrected
from countgeo_pipeline.labels.formats.count_table import totals
from countgeo_pipeline.labels.formats.reader import COWC_RESOLUTION_M, read_label_file
from countgeo_pipeline.labels.formats.suffixes import VECTOR_SUFFIXES
from countgeo_pipeline.labels.options import LabelOptions, Unlabelled
from countgeo_pipeline.labels.pairing import check_unpaired, is_cowc_mask, pair_files, pair_names
from countgeo_pipeline.labels.placing import NoLabelsError, Placer
from countgeo_pipeline.output.reader import Output
from countgeo_pipeline.tiling.survey import list_failures

MIXED_FAULT = "The labels mix counts with dots. Train on one, then add the other with --init."
COUNT_COLUMN_FAULT = "--count-column needs --fields alone, or a table as --labels."

log = logging.getLogger("countgeo")

Found = tuple[Path, Annotations | float]
"""A scene's label file, with either its labels in that scene's pixels or its count."""


@dataclass(frozen=True)
class Source:
    """What one file or folder labels, before any check that it is complete."""

    kind: Literal["dots", "corrected points", "image counts", "field counts"]
    areas: list[LabelledArea]
    """Dots and image counts cover whole images. An image with no labels is left out."""
    by_image: bool = True
    """False if one map layer was shared out among the images."""
    other_image: str = ""
    """A sentence for messages, if the labels name an image that was not given."""


def load_labels(
    scenes: list[Scene],
    path: Path | None,
    options: LabelOptions,
    regions: Fields | None = None,
    fields: Fields | None = None,
    whole_fields: bool = True,
) -> list[LabelledArea]:
    """Read one label file, a folder of them, or with no path, the files beside the scenes.

    Dots are complete inside `regions` or, without those, inside `fields`. Counts belong to images
    or to `fields`, and with `whole_fields` only to fields that lie on one scene.
    """
    source = read_source(scenes, path, options, regions, fields, whole_fields)
    if source.kind == "field counts":
        return source.areas
    labelled = {area.scene.name: area for area in source.areas}
    missing = [scene for scene in scenes if scene.name not in labelled]
    if source.kind == "corrected points":
        if options.classes:
            raise InputError(f"The points of {path} have no classes. Leave --class out.")
        if missing:
            log.warning("Left out %d images on which %s has no labelled area.", len(missing), path)
        return source.areas
    if options.count_column and source.kind == "dots":
        raise InputError(COUNT_COLUMN_FAULT)
    if not (regions := regions or fields):
        check_missing(missing, scenes, options.unlabelled, source.other_image)
    if options.unlabelled != "unknown":
        total = None if source.kind == "dots" else 0.0
        labelled |= {scene.name: LabelledArea(scene, scene.frame, total=total) for scene in missing}
    areas = [labelled[scene.name] for scene in scenes if scene.name in labelled]
    if source.kind == "image counts":
        if not (areas := [area for area in areas if not np.isnan(area.count)]):
            raise InputError(f"Every count in {path} for these images is blank.")
        return areas
    if not regions:
        return labelled_parts(areas, options.unlabelled, len(missing), source.by_image)
    if not (areas := within_regions(areas, regions, options.unlabelled)):
        raise InputError(f"No image that has labels lies in a polygon of {regions.path}.")
    return dotted_parts(areas, options.unlabelled) if regions is fields else areas


def read_source(
    scenes: list[Scene],
    path: Path | None,
    options: LabelOptions,
    regions: Fields | None,
    fields: Fields | None,
    whole_fields: bool,
    classes_seen: set[str] | None = None,
) -> Source:
    """Read labels and place them on the scenes.

    With `classes_seen`, their classes are added to it, and they need only one of those chosen.
    """
    if path and not path.exists():
        raise InputError(
            f"{display_name(str(path))} does not exist. Give the path of a local file or folder."
        )
    finder = _Finder(options)
    if counted := _field_counts(scenes, path, finder, fields, whole_fields):
        if regions:
            raise InputError("--regions is for dots. With counts, leave the unknown ones blank.")
        return Source("field counts", counted)
    if regions := regions or fields:
        regions.check_against(scenes)
    if path and options.labels_layer in (None, "points") and Output.find(path):
        return Source("corrected points", load_corrected(scenes, Output.open(path), regions))
    found = finder.find(scenes, path)
    if classes_seen is None:
        check_classes(options.classes, finder.classes_seen)
    elif any(found):
        if options.classes and finder.classes_seen.isdisjoint(map(str.lower, options.classes)):
            check_classes(options.classes, finder.classes_seen, f" in {path}")
        classes_seen |= finder.classes_seen
    finder.placer.report()
    if not any(found):
        where = f"{path} has no labels for" if path else "No label file lies beside"
        raise NoLabelsError(
            f"{where} any of the images, such as {scenes[0].name}.{finder.other_image} Pass "
            "--labels with one file for them all, or a folder with a file named after each."
        )
    if len({isinstance(labels[1], float) for labels in found if labels}) > 1:
        raise InputError(MIXED_FAULT)
    counts_only = any(labels and isinstance(labels[1], float) for labels in found)
    if counts_only and regions:
        raise InputError(
            f"One count for each image cannot be shared among the polygons of {regions.path}. "
            "Leave those out, or give a count for each plot."
        )
    areas = [_area(scene, *labels) for scene, labels in zip(scenes, found, strict=True) if labels]
    kind: Literal["image counts", "dots"] = "image counts" if counts_only else "dots"
    return Source(kind, areas, finder.by_image, finder.other_image)


def check_missing(
    missing: list[Scene], scenes: list[Scene], unlabelled: Unlabelled | None, other_image: str
) -> None:
    """Ask what the images with no labels mean, unless `unlabelled` says."""
    if missing and not unlabelled:
        raise InputError(
            f"{len(missing)} of the {len(scenes)} images have no labels, such as "
            f"{missing[0].name}.{other_image} Pass --unlabelled empty if they hold no "
            "objects, or --unlabelled unknown to skip them."
        )


def check_classes(chosen: Collection[str], seen: set[str], where: str = "") -> None:
    """Refuse a chosen class that no label has. With none chosen, say that all count alike."""
    listed = ", ".join(sorted(seen)[:20]) or "none"
    if unknown := {name.lower() for name in chosen} - seen:
        raise InputError(
            f"No label{where} has the class {unknown.pop()!r}. Their classes are: {listed}."
        )
    if len(seen) > 1 and not chosen:
        log.info("Labels of every class count alike: %s. Choose some with --class.", listed)


def _field_counts(
    scenes: list[Scene], path: Path | None, finder: "_Finder", fields: Fields | None, whole: bool
) -> list[LabelledArea]:
    """The counted fields, if the labels are a column of `fields` or a table of counts by id."""
    if fields and not path and finder.options.count_column:
        return load_field_counts(scenes, fields, finder.options.count_column, whole)
    if fields and path and path.suffix.lower() in TABLE_SUFFIXES:
        table = finder.read(path, scenes[0])
        if isinstance(table, Counts) and table.ids is not None:
            return join_field_counts(scenes, fields, table, path, finder.options, whole)
    return []


class _Finder:
    def __init__(self, options: LabelOptions) -> None:
        self.options = options
        self.placer = Placer()
        self.classes_seen: set[str] = set()
        self.other_image = ""
        self.by_image = True
        self._last: tuple[Path, Annotations | Counts] | None = None

    def read(self, path: Path, scene: Scene) -> Annotations | Counts:
        """Read a file, unless it was the last to be read."""
        if not self._last or self._last[0] != path:
            self._last = path, read_label_file(path, scene, self.options)
        return self._last[1]

    def find(self, scenes: list[Scene], path: Path | None) -> list[Found | None]:
        if path and (path.is_file() or path.suffix.lower() == ".gdb"):
            return self._from_file(path, scenes)
        return self._from_files(pair_files(path, scenes), scenes)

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
        if failures:  # This file is its image's own, so no other --labels excuses its fault.
            raise InputError(str(failures[0]))
        return found

    def _from_file(self, path: Path, scenes: list[Scene]) -> list[Found | None]:
        annotations = self.read(path, scenes[0])
        if isinstance(annotations, Counts):
            return self._image_counts(annotations, scenes, path)
        annotations = self._chosen(annotations)
        is_table = path.suffix.lower() in TABLE_SUFFIXES  # With no rows, it labels an empty image.
        if annotations.images is not None and (annotations.listed or not is_table):
            rows = defaultdict(list)
            for row, image in enumerate(annotations.images.tolist()):
                rows[image].append(row)
            names = self._pair(annotations.listed, scenes, path)
            return [
                (path, self.placer.place(annotations[np.array(rows[name], int)], scene, path, name))
                if name
                else None
                for name, scene in zip(names, scenes, strict=True)
            ]
        if len(scenes) == 1 and (annotations.space != "map" or not len(annotations.xy)):
            return [(path, self.placer.place(annotations, scenes[0], path))]
        if annotations.space == "pixels" or (len(scenes) > 1 and not all(s.crs for s in scenes)):
            raise InputError(
                f"{path} does not say which of the {len(scenes)} images each label is on. Add an "
                "image column, or pass a folder with a file named after each image."
            )
        self.by_image &= len(scenes) == 1
        shares = self.placer.spread(replace(annotations, space="map"), scenes, path)
        return [(path, share) if len(share.xy) else None for share in shares]

    def _image_counts(self, table: Counts, scenes: list[Scene], path: Path) -> list[Found | None]:
        if table.images is None:
            raise InputError(
                f"{path} has a count for each {table.id_column}. Pass their polygons as --fields."
            )
        images = table.images.tolist()
        counts = totals(table, images, self.options.classes, path, images)
        if table.classes is not None:
            self.classes_seen |= set(np.char.lower(table.classes).tolist())
        return [(path, counts[name]) if name else None for name in self._pair(counts, scenes, path)]

    def _pair(self, names: Collection[str], scenes: list[Scene], path: Path) -> list[str | None]:
        paired = pair_names(names, scenes)
        check_unpaired(names, paired, scenes, path)
        if others := set(names) - set(paired):
            self.other_image = f" The labels name {min(others)}, which was not given."
        return paired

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


def _area(scene: Scene, path: Path, labels: Annotations | float) -> LabelledArea:
    if not isinstance(labels, Annotations):
        return LabelledArea(scene, scene.frame, total=labels)
    if len(labels.xy) and not scene.crs and path.suffix.lower() not in VECTOR_SUFFIXES:
        _check_upright(scene)
    if is_cowc_mask(path) and not scene.pixel_m:
        scene = replace(scene, pixel_m=(COWC_RESOLUTION_M, COWC_RESOLUTION_M))
    size_px = np.median(labels.sizes) if labels.sizes is not None and len(labels.sizes) else 0
    return LabelledArea(
        scene,
        scene.frame,
        labels.xy,
        size_px=float(size_px) or None,
        negatives=np.empty((0, 2)) if labels.negatives is None else labels.negatives,
        vouched=is_cowc_mask(path),
    )


def _check_upright(scene: Scene) -> None:
    with open_raster(scene.source, scene.name, scene.version) as dataset:
        orientation = dataset.tags().get("EXIF_Orientation", "1")
    if orientation not in ("0", "1"):
        raise InputError(
            f"{scene.name} has the EXIF orientation {orientation}, which some labelling tools "
            "apply and some do not. If yours did, turn its pixels, as with mogrify -auto-orient. "
            "If not, remove the tag."
        )
