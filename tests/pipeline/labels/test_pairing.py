"""Labels for images that were not given: a slip of the pen, or another part of the dataset."""

import pytest

from countgeo_pipeline.errors import InputError
from tests.pipeline.labels.support import DOTS, load, scene_at, write_csv


@pytest.fixture
def scenes(tmp_path):
    return [scene_at(tmp_path / "train" / "plot_1.tif")]


def labels_for(tmp_path, *images):
    return write_csv(tmp_path / "all.csv", "image,x,y", [(n, *xy) for n in images for xy in DOTS])


@pytest.mark.parametrize(
    "name",
    [
        *("plot_1 (1).tif", "plot_1 - Copy.tif", "Copy of plot_1.tif", "plot_1_final.tif"),
        *("plot_01.tif", "plot 1.tif", "plot1.tif", "plt_1.tif", "plott_1.tif", "plot_1.webp"),
        "train/plot_1.tif",
    ],
)
def test_a_name_that_is_nearly_an_images(tmp_path, scenes, name):
    with pytest.raises(InputError, match="which is not among the images, and is nearly"):
        load(scenes, labels_for(tmp_path, "plot_1.tif", name), unlabelled="empty")


def test_some_of_the_images_that_a_file_lists(tmp_path, scenes, caplog):
    scene_at(tmp_path / "val" / "plot_1 (1).tif")
    path = labels_for(tmp_path, "train/plot_1.tif", "val/plot_1.tif", "plot_11", "plot_1 (1).tif")
    assert [area.count for area in load(scenes, path)] == [3]
    assert "also labels 3 images that were not given" in caplog.text


def test_an_image_with_no_labels_names_those_left_over(tmp_path, pair):
    with pytest.raises(InputError, match=r"such as .*b\.tif\. The labels name second\.tif"):
        load(pair, labels_for(tmp_path, "a.tif", "second.tif"))


def test_a_folder_of_label_files(tmp_path, scenes):
    for name in ("plot_1", "plot_2", "plot_1_notes"):
        write_csv(tmp_path / "labels" / f"{name}.csv", "x,y", DOTS)
    assert load(scenes, tmp_path / "labels")[0].count == 3
    write_csv(tmp_path / "labels" / "plot_1 (1).csv", "x,y", DOTS)
    with pytest.raises(InputError, match=r"plot_1 \(1\)\.csv is named after no image"):
        load(scenes, tmp_path / "labels")
