"""Labelled areas that are fields: hand counts of plots, and dots that are scored by field."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import Fields, find_column
from countgeo_pipeline.fields.tables import Table, bare_name, is_workbook
from countgeo_pipeline.geometry.crs import LON_LAT
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.labels.annotations import Counts, Texts
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.formats.count_table import check_counts, totals
from countgeo_pipeline.labels.options import LabelOptions
from countgeo_pipeline.labels.pairing import check_unpaired, pair_names
from countgeo_pipeline.labels.placing import NoLabelsError

log = logging.getLogger("countgeo")


def load_field_counts(
    scenes: list[Scene], fields: Fields, column: str, whole: bool = True
) -> list[LabelledArea]:
    """An area for each field that has a count in its own `column`.

    A field that spans scenes is left out if areas must be `whole`, and otherwise comes in pieces.
    """
    values = find_column(fields.stored.attributes, column, fields.path).to_pylist()
    # Text is read as the cells of a CSV are. With six decimals, a float is never ambiguous.
    cells = (f"{v:.6f}" if isinstance(v, float) else "" if v is None else str(v) for v in values)
    rows = [(line, [cell.replace("nan", "")]) for line, cell in enumerate(cells, 1)]
    counts = Table(fields.path, ",", [column], [column], rows).numbers((column,), counts=True)[:, 0]
    check_counts(counts, fields.path)
    return _counted_fields({scene.name: counts for scene in scenes}, scenes, fields, whole)


def join_field_counts(
    scenes: list[Scene],
    fields: Fields,
    table: Counts,
    path: Path,
    options: LabelOptions,
    whole: bool = True,
) -> list[LabelledArea]:
    """Like `load_field_counts`, from a table that is joined to the fields by id."""
    assert table.ids is not None
    column, field_ids = _field_ids(fields, table.id_column, options.id_column)
    rows = defaultdict(list)
    for row, value in enumerate(field_ids.to_pylist()):
        rows[_plain_id(value)].append(row)
    ids = [_plain_id(value) for value in table.ids.tolist()]
    ids = _as_fields_spell_them(ids, list(rows), path)
    unknown = [key for key in dict.fromkeys(ids) if key not in rows]
    repeated = [key for key in dict.fromkeys(ids) if len(rows.get(key, ())) > 1]
    for fault, bad in (("no field", unknown), ("several fields", repeated)):
        if bad:
            raise InputError(
                f"{len(bad)} ids in {path} match {fault} in the column {column} of {fields.path}: "
                f"{', '.join(map(repr, bad[:5]))}. Correct them, or choose another --id-column."
            )
    images = [""] * len(ids) if table.images is None else table.images.tolist()
    keys = [f"{rows[key][0]} {image}" for key, image in zip(ids, images, strict=True)]
    by_image: dict[str, Floats] = defaultdict(lambda: np.full(len(fields), np.nan))
    summed = totals(table, keys, options.classes, path, [f"{table.id_column} {key}" for key in ids])
    for key, count in summed.items():
        row_text, image = key.split(" ", 1)
        by_image[image][int(row_text)] = count
    names = _image_names(table.images, scenes, path)
    counts = {s.name: by_image[n] for s, n in zip(scenes, names, strict=True) if n is not None}
    counted = [scene for scene in scenes if scene.name in counts]
    return _counted_fields(counts, counted, replace(fields, ids=field_ids), whole)


def cut_by_field(labelled: list[LabelledArea], fields: Fields) -> list[LabelledArea]:
    """The labelled part of each field, named after it. One that spans images comes in pieces."""
    fields.check_against([area.scene for area in labelled])
    samples = [piece for _, _, pieces in _cut(labelled, fields) for piece in pieces]
    if not samples:
        raise InputError(f"No field in {fields.path} lies on a labelled area.")
    return samples


def _image_names(images: Texts | None, scenes: list[Scene], path: Path) -> list[str | None]:
    if images is None:
        return [""] * len(scenes)
    names = pair_names(listed := dict.fromkeys(images.tolist()), scenes)
    check_unpaired(listed, names, scenes, path)
    if not any(names):
        raise NoLabelsError(
            f"{path} has no counts for any of the images, such as {scenes[0].name}."
        )
    return names


def _field_ids(fields: Fields, title: str, chosen: str | None) -> tuple[str, pa.Array]:
    """The fields' column to join on. Row numbers are never used: they could match by chance."""
    columns = {bare_name(name): name for name in fields.stored.attributes.column_names}
    if not (name := chosen or columns.get(bare_name(title)) or columns.get("fieldid")):
        raise InputError(
            f"{fields.path} has no column {title} to join the counts on. Name the one that holds "
            f"those ids with --id-column. It has: {', '.join(columns.values()) or 'none'}."
        )
    return name, find_column(fields.stored.attributes, name, fields.path)


def _as_fields_spell_them(ids: list[str], field_ids: list[str], path: Path) -> list[str]:
    """Undo what a spreadsheet does to ids: it saves 007 as 7, and 1.10 as 1.1."""
    spellings = defaultdict(list)
    for key in field_ids:
        spellings[_as_number(key)].append(key)
    alike = [spellings.get(_as_number(key), []) for key in ids]
    has_lost_zeros = is_workbook(path) and all(key == _as_number(key) for key in ids)
    if has_lost_zeros and (unclear := next((keys for keys in alike if len(keys) > 1), None)):
        raise InputError(
            f"The ids in {path} do not tell the fields {' and '.join(unclear)} apart. Give them "
            "as text, in a CSV."
        )
    # 1.10 is not another spelling of 1.1, but 007 is one of 7.
    return [
        keys[0] if len(keys) == 1 and key.isdecimal() else key
        for key, keys in zip(ids, alike, strict=True)
    ]


def _as_number(key: str) -> str:
    return f"{float(key):.15g}" if re.fullmatch(r"(?=.{1,15}$)\d+(\.\d+)?", key) else key


def _plain_id(value: object) -> str:
    """An id as text, so that 7, "7" and 7.0 are equal."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", str(value).strip())


def _counted_fields(
    counts: dict[str, Floats], scenes: list[Scene], fields: Fields, whole: bool
) -> list[LabelledArea]:
    """`counts` has, for each scene's name, one count for each field."""
    fields.check_against(scenes)
    labelled, used = [], set()
    for row, shares, pieces in _cut([LabelledArea(s, s.frame) for s in scenes], fields):
        known = [c for p in pieces if not np.isnan(c := float(counts[p.scene.name][row]))]
        if known and (shares[0] if whole else sum(shares)) > 0.99:
            kept = list(zip(pieces, shares, strict=True))[: 1 if shares[0] > 0.99 else None]
            covered = sum(share for _, share in kept)
            labelled += [replace(p, total=known[0] * (share / covered)) for p, share in kept]
            used.add(row)
    where = "wholly on one image" if whole else "wholly on the images"
    if not labelled:
        raise NoLabelsError(f"No field in {fields.path} both has a count and lies {where}.")
    has_count = np.flatnonzero(~np.isnan(list(counts.values())).all(axis=0))
    if unused := [fields.ids[row].as_py() for row in has_count.tolist() if row not in used]:
        log.warning(
            "Left out %d counted fields, such as %s, that do not lie %s.",
            *(len(unused), unused[0], where),
        )
    return sorted(labelled, key=lambda area: area.scene.name)


def _cut(
    labelled: list[LabelledArea], fields: Fields
) -> Iterator[tuple[int, list[float], list[LabelledArea]]]:
    """For each field on each flight: its row, and its pieces with their fractions of its area.

    The pieces do not overlap, and the largest comes first.
    """
    flights = _flights(labelled)
    for flight in flights:
        found = defaultdict(list)
        for area in flight:
            scene = area.scene
            rows, shapes = fields.near(scene.footprint(scene.crs), scene.crs)
            for row, shape in zip(rows, scene.shapes_to_pixels(shapes, scene.crs), strict=True):
                found[int(row)].append((area.within(shape), shape.area))
        for row, parts in sorted(found.items()):
            name = _plain_id(fields.ids[row].as_py())
            pieces: list[LabelledArea] = []
            shares = []
            for part, field_px in sorted(parts, key=lambda p: -p[0].region.area / p[1]):
                for piece in pieces:
                    on_map = piece.scene.shapes_to_map(np.array([piece.region]), part.scene.crs)
                    taken = part.scene.shapes_to_pixels(on_map, part.scene.crs)[0]
                    part = part.within(part.region - taken)
                if part.region.area >= 1 and part.region.area > part.region.length / 100:
                    if not pieces and len(flights) > 1:
                        name = f"{name} on {part.scene.name}"
                    pieces.append(replace(part, name=name))
                    shares.append(part.region.area / field_px)
            if pieces:
                yield row, shares, pieces


def _flights(labelled: list[LabelledArea]) -> list[list[LabelledArea]]:
    """Group the tiles of one mosaic. An image that a group mostly covers is another flight's."""
    footprints = np.array([area.scene.footprint(LON_LAT) for area in labelled])
    tree, flight_of = shapely.STRtree(footprints), np.full(len(labelled), -1)
    for at, footprint in enumerate(footprints):
        near, flight = tree.query(footprint), 0
        while len(others := footprints[near[flight_of[near] == flight]]):
            covered = shapely.union_all(others)
            if (covered & footprint).area < 0.6 * min(footprint.area, covered.area):
                break
            flight += 1
        flight_of[at] = flight
    flights = defaultdict(list)
    for area, flight in zip(labelled, flight_of.tolist(), strict=True):
        flights[flight].append(area)
    return list(flights.values())
