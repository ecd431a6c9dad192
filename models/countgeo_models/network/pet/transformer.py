"""Window attention: the encoder of the paper's equation 1 and the decoder of its equation 2."""

from torch import Tensor, nn
from torch.nn import functional as F

from countgeo_models.network.architecture import CELL_PX, PetSize, Window
from countgeo_models.network.pet.windows import (
    as_map,
    as_sequences,
    as_windows,
    centres_px,
    sine_embedding,
)


class Attention(nn.Module):
    """Multi-head attention, with its residual and layer norm."""

    def __init__(self, size: PetSize) -> None:
        super().__init__()
        self.heads = size.heads
        self.query, self.out = (nn.Linear(size.width, size.width) for _ in range(2))
        # With one head, `query` can do the key's projection too, and `out` the value's.
        self.key, self.value = (
            nn.Linear(size.width, size.width) if size.heads > 1 else nn.Identity() for _ in range(2)
        )
        self.norm = nn.LayerNorm(size.width)

    def forward(self, x: Tensor, position: Tensor, seen: Tensor, seen_position: Tensor) -> Tensor:
        """`x` (windows, n, width) attends to `seen` (windows, m, width) -> (windows, n, width)."""
        placed = x + position
        seen_placed = placed if seen is x else seen + seen_position
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(placed), self.key(seen_placed), self.value(seen))
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        normed: Tensor = self.norm(x + self.out(attended))
        return normed


class FeedForward(nn.Module):
    """The feed-forward network, with its residual and layer norm."""

    def __init__(self, size: PetSize) -> None:
        super().__init__()
        self.widen = nn.Linear(size.width, size.feed_forward)
        self.narrow = nn.Linear(size.feed_forward, size.width)
        self.norm = nn.LayerNorm(size.width)

    def forward(self, x: Tensor) -> Tensor:
        normed: Tensor = self.norm(x + self.narrow(self.widen(x).relu_()))
        return normed


class EncoderLayer(nn.Module):
    def __init__(self, size: PetSize, window: Window) -> None:
        super().__init__()
        self.window = window
        self.attention = Attention(size)
        self.feed_forward = FeedForward(size)
        position = sine_embedding(centres_px(window, CELL_PX), size.width)
        self.position = nn.Buffer(position, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """(batch, rows, cols, width) -> the same shape."""
        x = as_sequences(as_windows(tokens, self.window))
        x = self.feed_forward(self.attention(x, self.position, x, self.position))
        return as_map(x, self.window, tokens.shape)


class DecoderLayer(nn.Module):
    def __init__(self, size: PetSize) -> None:
        super().__init__()
        self.self_attention = Attention(size)
        self.cross_attention = Attention(size)
        self.feed_forward = FeedForward(size)

    def forward(
        self, x: Tensor, position: Tensor, memory: Tensor, memory_position: Tensor
    ) -> Tensor:
        """Queries (windows, n, width) and the encoded tokens under them -> (windows, n, width)."""
        x = self.self_attention(x, position, x, position)
        x = self.cross_attention(x, position, memory, memory_position)
        decoded: Tensor = self.feed_forward(x)
        return decoded
