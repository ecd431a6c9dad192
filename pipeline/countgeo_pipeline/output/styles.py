"""QGIS styles, in the table where QGIS itself saves a layer's default."""

import hashlib
import sqlite3
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import pyarrow as pa

from countgeo_pipeline.output.geopackage import Layer, column_names, connect, query, write_layer

_TABLE = "layer_styles"
_SCHEMA = pa.schema(
    [(f"f_{name}", pa.string()) for name in ("table_catalog", "table_schema", "table_name")]
    + [(name, pa.string()) for name in ("f_geometry_column", "styleName", "styleQML", "styleSLD")]
    + [("useAsDefault", pa.bool_())]
    + [(name, pa.string()) for name in ("description", "owner", "ui")]
    + [("update_time", pa.timestamp("ms", "UTC"))]
)
_NAME = "countgeo"
_RAMP = ("68,1,84", "59,82,139", "33,145,140", "94,201,98", "253,231,37")
"""Viridis."""
_CLEAR, _RED = "0,0,0,0", "227,26,28,255"


def write_styles(path: Path) -> None:
    """Replace countgeo's styles. Styles that a user made or changed stay, as does their default."""
    columns = column_names(path, _TABLE)
    if not columns:
        write_layer(path, Layer(_TABLE, [_SCHEMA.empty_table()]))
    elif not columns >= {name.lower() for name in _SCHEMA.names}:
        return  # QGIS did not make this table.
    styles = {"counts": _counts_style(path), "points": _points_style(), "scenes": _scenes_style()}
    try:
        with connect(path) as file, file:
            file.execute("PRAGMA synchronous = OFF")
            file.create_function("signature", 1, _signature)
            file.execute(f"DELETE FROM {_TABLE} WHERE description = signature(styleQML)")
            file.executemany(
                f"""INSERT INTO {_TABLE} ({", ".join(_SCHEMA.names)})
                SELECT '', '', :layer, column_name, '{_NAME}', :qml, '',
                    NOT EXISTS (
                        SELECT 1 FROM {_TABLE} WHERE f_table_name = :layer AND useAsDefault
                    ),
                    signature(:qml), '', NULL, strftime('%Y-%m-%dT%H:%M:%fZ', 'now')
                FROM gpkg_geometry_columns WHERE table_name = :layer""",
                [{"layer": layer, "qml": qml} for layer, qml in styles.items()],
            )
    except sqlite3.Error as error:
        raise OSError(f"the styles failed: {error}") from error


def _signature(qml: object) -> str:
    """A style's description. It holds a hash, which shows whether a user has changed the style."""
    return f"Written by countgeo ({hashlib.sha256(str(qml).encode()).hexdigest()[:12]})"


def _counts_style(path: Path) -> str:
    """Five classes of about as many rows each, and a red outline on what is flagged."""
    sample = 'SELECT "count" FROM counts WHERE "count" IS NOT NULL LIMIT 1000000'
    counts = np.array([count for (count,) in query(path, sample)] or [0.0])
    quantiles = np.quantile(counts, np.arange(1, len(_RAMP)) / len(_RAMP))
    breaks = sorted({float(f"{value:.3g}") for value in quantiles})
    colours = [_RAMP[round(at)] for at in np.linspace(0, len(_RAMP) - 1, len(breaks) + 1)]
    rules = []
    for low, high, colour in zip([None, *breaks], [*breaks, None], colours, strict=True):
        bounds = [(sign, f"{at:.10g}") for sign, at in ((">", low), ("<=", high)) if at is not None]
        rules.append(
            (
                ", ".join(f"{'over' if sign == '>' else 'up to'} {at}" for sign, at in bounds),
                " AND ".join(f'"count" {sign} {at}' for sign, at in bounds),
                _fill(f"{colour},140", "255,255,255,255", 0.1),
            )
        )
    rules.append(("not covered", '"count" IS NULL', _fill("160,160,160,90", "90,90,90,255", 0.1)))
    rules.append(("flagged", '"flag" IS NOT NULL AND "coverage" > 0', _fill(_CLEAR, _RED, 0.6)))
    return _qml("fill", "SimpleFill", rules)


def _points_style() -> str:
    dot = {"name": "circle", "color": "255,0,255,255", "outline_color": "255,255,255,255"}
    return _qml("marker", "SimpleMarker", [("object", "", dot | {"size": "1.4"})])


def _scenes_style() -> str:
    rules = [
        ("done", "\"status\" = 'done'", _fill(_CLEAR, "90,90,90,255", 0.3)),
        ("failed", "\"status\" = 'failed'", _fill("227,26,28,60", _RED, 0.6)),
    ]
    return _qml("fill", "SimpleFill", rules)


def _fill(colour: str, outline: str, width_mm: float) -> dict[str, str]:
    return {"color": colour, "outline_color": outline, "outline_width": str(width_mm)}


def _qml(kind: str, symbol_layer: str, rules: list[tuple[str, str, dict[str, str]]]) -> str:
    """A rule-based renderer, from each rule's label, filter and symbol."""
    root = Element("qgis", version="3.22.0", styleCategories="Symbology")
    renderer = SubElement(root, "renderer-v2", type="RuleRenderer")
    listed, symbols = SubElement(renderer, "rules", key="all"), SubElement(renderer, "symbols")
    for index, (label, condition, properties) in enumerate(rules):
        name = str(index)
        SubElement(listed, "rule", key=name, label=label, filter=condition, symbol=name)
        symbol = SubElement(symbols, "symbol", type=kind, name=name, alpha="1")
        layer = SubElement(symbol, "layer", {"class": symbol_layer, "enabled": "1"})
        options = SubElement(layer, "Option", type="Map")
        for key, value in properties.items():
            SubElement(options, "Option", type="QString", name=key, value=value)
    return tostring(root, encoding="unicode")
