"""What an existing output holds, and whether a new run would lose any of it."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.output.geopackage import FORMAT_VERSION, read_settings

_WAY_OUT = "Pass --overwrite to replace it, or choose another --out."


@dataclass(frozen=True)
class Previous:
    """A GeoPackage that countgeo wrote."""

    path: Path
    settings: dict[str, str]
    done: frozenset[str]
    """The scenes that it has counts for."""

    @classmethod
    def find(cls, path: Path, overwrite: bool) -> "Previous | None":
        if not path.exists() or not path.stat().st_size:
            return None
        settings = read_settings(path)
        # Closing the last connection removes the write-ahead log, so one that is left is in use.
        if Path(f"{path.resolve()}-wal").exists():
            raise InputError(
                f"{path} is open in another program, such as QGIS. Close it there first."
            )
        if settings is None or settings["format_version"] != str(FORMAT_VERSION):
            if overwrite:
                return None
            writer = "a newer countgeo" if settings else "something other than countgeo"
            raise InputError(f"{path} exists, and was written by {writer}. {_WAY_OUT}")
        with closing(sqlite3.connect(path)) as database:
            try:
                rows = database.execute("SELECT scene FROM scenes WHERE status = 'done'").fetchall()
            except sqlite3.OperationalError:  # The layer was deleted, which counts as an edit.
                rows = []
        return cls(path, settings, frozenset(scene for (scene,) in rows))

    def check_extended_by(self, settings: Mapping[str, str], scenes: list[str]) -> None:
        """Refuse a run that differs in any of `settings`, or leaves out an earlier scene."""
        if changed := [name for name in settings if self.settings.get(name) != settings[name]]:
            was, now = self.settings.get(changed[0]), settings[changed[0]]
            raise InputError(
                f"{self.path} holds counts made with {changed[0]} {was or 'unset'}, and this run "
                f"has {now or 'none'}. They would be lost. {_WAY_OUT}"
            )
        if dropped := sorted(self.done - set(scenes)):
            raise InputError(
                f"{self.path} holds the counts of {len(dropped)} scenes that this run leaves out, "
                f"such as {dropped[0]}. They would be lost. {_WAY_OUT}"
            )
