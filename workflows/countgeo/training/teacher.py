"""The teacher: heads on frozen DINOv2 features, one for each fold, which vote on every point."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
import torch

from countgeo.training.recipe import Training
from countgeo.training.schedule import Labels, Stage
from countgeo.training.token_cache import TokenCache, frozen_tokens
from countgeo.training.trainer import Trainer
from countgeo_models.card import Calibration
from countgeo_models.inference.duplicates import MIN_MERGED_SCORE, without_duplicates
from countgeo_models.network.network import Network
from countgeo_models.network.pet.quadtree import Queries
from countgeo_models.training.weights import copy_of
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.points import Points
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.window import read_mosaic
from countgeo_pipeline.labels.area import LabelledArea

MIN_STEPS = 150
_ONE_BLOCK_PX = 2**20


@dataclass(frozen=True)
class Votes:
    """What the teacher found in one area, before any threshold. Positions are the scene's."""

    area: LabelledArea
    by_fold: list[Points]
    together: Points
    windows: int
    """How many windows DINOv2 ran on."""


@dataclass(frozen=True)
class Teacher:
    networks: list[Network]
    """They share the frozen part. Each has seen nothing of the fold at its index."""
    scale: Scale
    duplicates: Calibration

    @classmethod
    def fit(
        cls,
        untrained: Network,
        cache: TokenCache,
        folds: int,
        training: Training,
        scale: Scale,
        duplicates: Calibration,
    ) -> "Teacher":
        """Train on cached features alone, which takes seconds."""
        networks = [copy_of(untrained) for _ in range(folds)]
        for fold, network in enumerate(networks):
            rest = cache.without(fold)
            trainer = Trainer(network, training, Stage(Labels.FOLD, 1))
            for _ in trainer.run(rest, np.inf, max(MIN_STEPS, 2 * len(rest.windows))):
                pass
        return cls([network.eval() for network in networks], scale, duplicates)

    @torch.no_grad()
    def vote(self, area: LabelledArea) -> Votes:
        """Find points in an area of a few windows. DINOv2 runs once for all the networks."""
        first, grid = self.networks[0], Grid.of(area.scene, self.scale)
        step, halo_px = first.trunk.window_px, first.halo_px
        corners = grid.from_scene(shapely.get_coordinates(area.region), area.scene)
        low = corners.min(axis=0).round()
        windows = np.ceil((corners.max(axis=0) - low - 2) / step).clip(1)
        box = Box(*np.r_[low, low + windows * step].astype(int).tolist()).grown(halo_px)
        read, side = read_mosaic([area.scene], grid, box), step + 2 * halo_px
        pixels, valid = (
            torch.from_numpy(planes)
            .to(first.mean.device)
            .unfold(1, side, step)
            .unfold(2, side, step)
            .flatten(1, 2)
            .transpose(0, 1)
            for planes in (read.pixels, read.valid[None])
        )
        tokens, scaled = (
            frozen_tokens(first, pixels, valid[:, 0]),
            first.scaled(pixels, valid[:, 0]),
        )
        index = torch.arange(len(pixels), device=pixels.device)
        origins = step * torch.stack([index % int(windows[0]), index // int(windows[0])], 1)
        found = []
        for network in self.networks:
            assert network.pet
            encoding = network.pet.encode(
                network.trunk(scaled, tokens.float()).without_halo(halo_px)
            )
            queries = network.pet.decode(encoding, encoding.split_logits > 0)
            moved = origins[queries.image]
            found.append(
                replace(queries, anchor=queries.anchor + moved, point=queries.point + moved)
            )

        def points(voters: Sequence[Queries]) -> Points:
            merged = self._merged(voters)
            xy = grid.to_scene(merged.xy + low, area.scene)
            return merged.moved_to(xy)[shapely.contains_xy(area.region, xy)]

        return Votes(area, [points([each]) for each in found], points(found), len(pixels))

    def _merged(self, voters: Sequence[Queries]) -> Points:
        queries = Queries.concatenate(voters)
        queries = queries[queries.logit.sigmoid() >= MIN_MERGED_SCORE]
        scores = queries.logit.sigmoid() / len(voters)
        anchors, xy, votes = (
            values.cpu().numpy() for values in (queries.anchor, queries.point, scores)
        )
        points = Points(*without_duplicates(anchors, xy, votes, self.duplicates, _ONE_BLOCK_PX))
        return points[points.scores > 0]


def threshold_for(found: Iterable[Points], count: float) -> float:
    """The score that `count` of the points reach, kept between 0.05 and 0.6.

    Where objects are easy, scores crowd near 1, and a threshold among them would be arbitrary.
    """
    scores = np.sort(np.concatenate([[0], *(points.scores for points in found)]))[::-1]
    at = min(round(count), len(scores) - 1)
    return float(np.clip(scores[max(at - 1, 0) : at + 1].mean(), 0.05, 0.6))
