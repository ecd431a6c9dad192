"""A drawn suburb, like enough to aerial imagery at 0.6 m that the bundled model finds its trees."""

import numpy as np
from scipy.ndimage import gaussian_filter

SIDE_PX = 192
_BLOCK_PX = 96
"""From one street to the next."""
_TREE_ROWS = [(25, 12, 24), (54, 44, 48), (83, 14, 28)]
"""Each one's distance from the top of its block, its first tree's column, and their spacing."""

# Red, green, blue and near-infrared.
_SOIL = 150, 142, 122, 140
_LAWN = 100, 125, 90, 180
_PAVEMENT = 185, 182, 175, 150
_ASPHALT = 105, 106, 110, 80
_ROOF = 170, 150, 140, 130
_SHADOW = 40, 48, 58, 42
_LEAVES = 62, 84, 62, 165


def streets():
    """Four bands of pixels, and each tree's (col, row). Lawns and houses' shadows are no trees."""
    rng = np.random.RandomState(0)  # Unlike default_rng's, its numbers are fixed for good.
    rows, cols = np.indices((SIDE_PX, SIDE_PX)) + 0.5
    pixels = np.zeros((SIDE_PX, SIDE_PX, 4))

    def texture(blur_px):
        values = gaussian_filter(rng.normal(size=rows.shape), blur_px)
        return values / values.std()

    def paint(where, colour, grain=0.02):
        pixels[where] = np.outer(1 + grain * texture(0.8)[where], colour)

    def shadow_of(shape):
        return np.roll(shape, (-4, -3), axis=(0, 1))

    paint(rows > 0, _SOIL, grain=0.05)
    paint(((rows - 28) % _BLOCK_PX < 50) & (cols % _BLOCK_PX < 40), _LAWN)
    paint(rows % _BLOCK_PX < 20, _PAVEMENT)
    paint((rows - 3) % _BLOCK_PX < 14, _ASPHALT)
    roofs = ((rows - 40) % _BLOCK_PX < 26) & ((cols - 8) % 48 < 24)
    paint(shadow_of(roofs), _SHADOW)
    paint(roofs, _ROOF)

    places = [
        (col, top + row)
        for top in range(0, SIDE_PX, _BLOCK_PX)
        for row, first, spacing in _TREE_ROWS
        for col in range(first, SIDE_PX - 3, spacing)
    ]
    trees = places + rng.uniform(-3, 3, np.shape(places))
    for (col, row), radius in zip(trees, rng.uniform(4.5, 7, len(trees)), strict=True):
        crown = np.hypot(cols - col, rows - row) < radius * (1 + 0.12 * texture(1.5))
        paint(shadow_of(crown), _SHADOW)
        paint(crown, _LEAVES, grain=0.25)
        pixels[crown] *= (1 + 0.25 * (cols - col + rows - row) / radius)[crown, None]  # Sunlight.
    blurred = gaussian_filter(pixels, (0.6, 0.6, 0))
    return np.moveaxis(blurred, -1, 0).round().clip(1, 254).astype(np.uint8), trees
