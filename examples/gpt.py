"""A small byte-level GPT and real text to train it on."""

from __future__ import annotations

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        # Each is (batch, heads, positions, 32).
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, width: int = 128, layers: int = 3, context: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, text: Tensor) -> Tensor:
        """Returns the loss of predicting each byte from those before it."""
        x = self.tokens(text[:, :-1]) + self.positions.weight[: text.shape[1] - 1]
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


def read_text(path: Path | None = None) -> Tensor:
    """Returns the file's bytes, or the language reference that ships with Python."""
    content = path.read_bytes() if path else "\n".join(topics.values()).encode()
    if len(content) < 1000:
        raise ValueError(f"{path} has only {len(content)} bytes: name a text of at least 1,000")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def batch(text: Tensor, seed: int, size: int = 16, context: int = 64) -> Tensor:
    starts = torch.randint(len(text) - context, (size, 1), generator=torch.Generator().manual_seed(seed))
    return text[starts + torch.arange(context + 1)].long()
