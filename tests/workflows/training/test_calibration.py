from types import SimpleNamespace

import pytest

from countgeo.training.calibration import totals_to_carry


def counted(found, true=100):
    return [
        SimpleNamespace(gsp_count=found, points=range(found), truth=SimpleNamespace(count=true))
    ]


@pytest.mark.parametrize(
    ("on_learned", "on_held_out", "carried"),
    [(110, 100, 110), (80, 80, 100), (167, 90, 120), (50, 100, 83.3)],
)
def test_the_final_network_takes_only_a_modest_bias_from_the_folds(
    on_learned, on_held_out, carried
):
    totals = totals_to_carry(counted(on_learned), counted(on_held_out), aim=1)
    assert totals == pytest.approx([carried] * 2, abs=0.2)
