"""What an existing output holds, and whether a new run would lose any of it."""

import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.output.geopackage import FORMAT_VERSION, query
from countgeo_pipeline.output.scene_paths import ScenePath, missing_from, scene_paths

LAYERS = ("counts", "points", "scenes", "count_map")
"""Ours, besides `run`."""
_WAY_OUT = "Pass --overwrite to replace it, or choose another --out."


@dataclass(frozen=True)
class Previous:
    """A GeoPackage that countgeo wrote."""

    path: Path
    settings: dict[str, str]
    done: list[ScenePath]
    """The scenes that it has counts for."""
    inputs_digest: str | None
    """Of the inputs that it is up to date with. None once a part of it has been deleted."""

    @classmethod
    def find(cls, path: Path, overwrite: bool) -> "Previous | None":
        if not path.exists() or not path.stat().st_size:
            return None
        path.open("rb").close()  # A file that we may not read must not pass for a stranger's.
        check_closed(path)
        settings = dict(query(path, "SELECT setting, value FROM run"))
        ours = "countgeo_version" in settings
        if not ours or settings.get("format_version") != str(FORMAT_VERSION):
            if overwrite:
                return None
            cause = (
                "was written by a newer countgeo"
                if ours
                else "was written by something other than countgeo, or has lost its run layer"
            )
            raise InputError(f"{path} exists, and {cause}. {_WAY_OUT}")
        select = "SELECT scene, {} FROM scenes WHERE status = 'done' ORDER BY scene"
        # Where the paths' columns are gone, the names are all there is to go by.
        done = query(path, select.format("relative_path, absolute_path")) or query(
            path, select.format("scene, scene")
        )
        layers = {name for (name,) in query(path, "SELECT table_name FROM gpkg_contents")}
        is_whole = layers >= set(LAYERS) and "totals" in settings
        digest = settings.get("inputs_sha256") if is_whole else None
        return cls(path, settings, [ScenePath(*row) for row in done], digest)

    def check_extended_by(
        self, settings: Mapping[str, str], field_options: Mapping[str, str], scenes: list[str]
    ) -> None:
        """Refuse a run that differs in any of `settings`, or leaves out an earlier scene.

        `field_options` matter only through the shapes that they give, so they serve to explain.
        """
        if changed := self._changed(settings):
            difference = self._describe(changed[0], settings, field_options)
            raise InputError(
                f"{self.path} holds counts made with {difference}. They would be lost. {_WAY_OUT}"
            )
        if dropped := missing_from(scene_paths(scenes, self.path), self.done):
            name, _, path = dropped[0]
            example = f"{path} (here {name} is another file)" if name in scenes else name
            raise InputError(
                f"{self.path} holds the counts of {len(dropped)} scenes that this run leaves out, "
                f"such as {example}. They would be lost. {_WAY_OUT}"
            )

    def has_counts_of(self, scenes: Iterable[str]) -> bool:
        return len(missing_from(scene_paths(scenes, self.path), self.done)) < len(self.done)

    def _changed(self, settings: Mapping[str, str]) -> list[str]:
        return [name for name in settings if self.settings.get(name, "") != settings[name]]

    def _describe(
        self, name: str, settings: Mapping[str, str], field_options: Mapping[str, str]
    ) -> str:
        was, now = self.settings.get(name), settings[name]
        if name == "model_sha256":
            return f"another model ({self.settings.get('model')}, as it was then)"
        if name != "fields_sha256":
            return f"{name} {was or 'unset'}, and this run has {now or 'none'}"
        if not was:
            return "no fields, and this run has some"
        fields = f"the fields of {self.settings.get('fields')}"
        if not now:
            return f"{fields}, and this run has none"
        causes = [
            f"--{option.replace('_', '-')} was {self.settings.get(option) or 'unset'} and is now "
            f"{field_options[option] or 'unset'}"
            for option in self._changed(field_options)
        ]
        return "; ".join([f"{fields}, whose shapes differ from this run's", *causes])


def check_closed(path: Path) -> None:
    """A program that edits the file keeps a log beside it, with changes that the file lacks."""
    logs = [Path(f"{path.resolve()}-{kind}") for kind in ("wal", "journal")]
    if any(log.exists() for log in logs):
        # If that program has crashed, reading the file applies its log and removes it.
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as database:
            database.execute("SELECT count(*) FROM sqlite_master").fetchall()
    wal, journal = logs
    if wal.exists() or (journal.exists() and journal.stat().st_size):
        raise InputError(f"{path} is open in another program, such as QGIS. Close it there first.")
