import os
from pathlib import Path

import pytest

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.remote import display_name
from countgeo_pipeline.imagery.sources import find_images


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in/deep").mkdir(parents=True)
    others = ["._a.tif", "a.tif.msk", "a.tfw", "c_Annotated_Cars.png"]
    for name in ["a.tif", "B.TIF", "deep/c.png", "d [1].jpg", *others]:
        (tmp_path / "in" / name).touch()


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ("in", ["in/B.TIF", "in/a.tif", "in/d [1].jpg", "in/deep/c.png"]),
        ("in/**/*.png", ["in/deep/c.png"]),
        ("in/d [1].jpg", ["in/d [1].jpg"]),
        (["in/a.tif", "in/deep/../a.tif"], ["in/a.tif"]),
        (["s3://bucket/a.tif", "gone.tif"], ["gone.tif", "s3://bucket/a.tif"]),
    ],
)
def test_each_image_is_found_once(sources, expected):
    assert find_images(sources) == expected


@pytest.mark.usefixtures("folder")
def test_a_glob_that_finds_nothing():
    with pytest.raises(InputError, match=r"in/\*.jp2 holds no images"):
        find_images("in/*.jp2")


def test_urls_that_would_share_a_name():
    with pytest.raises(InputError, match="/get is given twice"):
        find_images(["https://127.0.0.1/get?id=1", "https://127.0.0.1/get?id=2"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:p@ss@host/a.tif?sig=a/b&c", "https://host/a.tif"),
        ("https://host/a.tif?f=UTF-8''a b\"@c/d#e&sig=abc", "https://host/a.tif"),
        ("https://me:p'a s\"s/w@o#r?d@127.0.0.1:8/a.tif?u=a@b.org/c", "https://127.0.0.1:8/a.tif"),
        ("https://me:12/34@a.test/a.tif#token", "https://a.test/a.tif"),
        ("https://me:p@ss/word@a.test/a.tif", "https://a.test/a.tif"),
        ("https://me:p#w@host/a.tif", "https://host/a.tif"),
        ("https://127.0.0.1:8/a@2x.tif?u=a@b.org/c", "https://127.0.0.1:8/a@2x.tif"),
        ("http://host:9000/b/a@2x.tif", "http://host:9000/b/a@2x.tif"),
        ("s3://key:se/cret@bucket/a#1.tif", "s3://bucket/a#1.tif"),
        (
            "/vsizip//vsicurl/https://me:pw@host/a.zip?sig=a/b",
            "/vsizip//vsicurl/https://host/a.zip",
        ),
        ("/vsicurl?url=https://host/a.tif&header.key=abc", "/vsicurl"),
        ("me:a@b/why?#.tif", "me:a@b/why?#.tif"),
        ("https:/me:pass@host/f.gpkg", "https:/host/f.gpkg"),
        ("s3://bucket/a@2x.tif", "s3://bucket/a@2x.tif"),
    ],
)
def test_secrets_are_stripped(text, expected):
    assert display_name(text) == expected


@pytest.mark.usefixtures("folder")
def test_links_are_followed_once_and_broken_ones_are_not_dropped():
    Path("top").mkdir()
    Path("beside.tif").touch()
    links = {"week": "../in/deep", "loop": ".", "up": "..", "gone.tif": "nowhere.tif"}
    for name, target in links.items():
        Path("top", name).symlink_to(target)
    assert find_images("top") == ["top/gone.tif", "top/week/c.png"]
    Path("top/disk").symlink_to("unmounted")
    with pytest.raises(InputError, match="top/disk is a broken link"):
        find_images("top")


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("source", ["in", "in/**/*.tif", "in/*/*.png"])
def test_an_unreadable_folder(monkeypatch, source):
    # Permissions do not bind root, whom tests often run as.
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "deep")
    with pytest.raises(InputError, match="in/deep cannot be read"):
        find_images(source)
