"""What an existing output holds, and whether a new run would lose any of it."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.output.geopackage import FORMAT_VERSION, query

LAYERS = ("counts", "points", "scenes", "count_map")
"""Ours, besides `run`."""
_WAY_OUT = "Pass --overwrite to replace it, or choose another --out."


@dataclass(frozen=True)
class Previous:
    """A GeoPackage that countgeo wrote."""

    path: Path
    settings: dict[str, str]
    done: frozenset[str]
    """The scenes that it has counts for."""
    inputs_digest: str | None
    """Of the inputs that it is up to date with. None once a part of it has been deleted."""

    @classmethod
    def find(cls, path: Path, overwrite: bool) -> "Previous | None":
        if not path.exists() or not path.stat().st_size:
            return None
        path.open("rb").close()  # A file that we may not read must not pass for a stranger's.
        _check_closed(path)
        settings = dict(query(path, "SELECT setting, value FROM run"))
        ours = "countgeo_version" in settings
        if not ours or settings.get("format_version") != str(FORMAT_VERSION):
            if overwrite:
                return None
            writer = "a newer countgeo" if ours else "something other than countgeo"
            raise InputError(f"{path} exists, and was written by {writer}. {_WAY_OUT}")
        done = query(path, "SELECT scene FROM scenes WHERE status = 'done'")
        layers = {name for (name,) in query(path, "SELECT table_name FROM gpkg_contents")}
        is_whole = layers >= set(LAYERS) and "totals" in settings
        digest = settings.get("inputs_sha256") if is_whole else None
        return cls(path, settings, frozenset(scene for (scene,) in done), digest)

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


def _check_closed(path: Path) -> None:
    """A program that edits the file keeps a log beside it, with changes that the file lacks."""
    logs = [Path(f"{path.resolve()}-{kind}") for kind in ("wal", "journal")]
    if any(log.exists() for log in logs):
        # If that program has crashed, reading the file applies its log and removes it.
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as database:
            database.execute("SELECT count(*) FROM sqlite_master").fetchall()
    wal, journal = logs
    if wal.exists() or (journal.exists() and journal.stat().st_size):
        raise InputError(f"{path} is open in another program, such as QGIS. Close it there first.")
