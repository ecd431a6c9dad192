import numpy as np
from affine import Affine
from openpyxl import Workbook

from countgeo_pipeline.imagery.scene import open_scene
from countgeo_pipeline.labels.loading import load_labels
from countgeo_pipeline.labels.options import LabelOptions
from tests.support import TRANSFORM, noise, write_raster

DOTS = np.array([[20.5, 10.5], [150.5, 40.5], [180.5, 90.5]])


def scene_at(path, col=0):
    path.parent.mkdir(exist_ok=True, parents=True)
    return open_scene(
        str(write_raster(path, noise(100, 200), TRANSFORM @ Affine.translation(col, 0)))
    )


def load(scenes, path, regions=None, fields=None, **options):
    return load_labels(scenes, path, LabelOptions(**options), regions, fields)


def write_csv(path, header, rows):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


def write_workbook(path, **sheets):
    book = Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path
