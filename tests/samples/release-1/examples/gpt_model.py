"""The model and the data of the GPT examples."""

import sys
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

CONTEXT = 64
BATCH = 16


class Corpus:
    def __init__(self, text):
        self.alphabet = sorted(set(text))
        # In bulk, since every restart does it again.
        points = torch.frombuffer(bytearray(text.encode("utf-32-le")), dtype=torch.int32)
        self.tokens = torch.searchsorted(torch.tensor(list(map(ord, self.alphabet))), points)

    @classmethod
    def load(cls, path):
        if path is None:
            return cls("\n".join(topics.values()))
        try:
            data = path.read_bytes()
        except OSError as error:
            sys.exit(f"cannot read --text {path}: {error.strerror}")
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        text = "\n".join(data.decode(encoding, errors="replace").splitlines())
        if len(text) <= CONTEXT + 1:
            sys.exit(f"--text {path} is too short; it needs more than {CONTEXT + 1} characters")
        return cls(text)

    def windows(self):
        """The dataset: each row is a context and the character after it."""
        return self.tokens.unfold(0, CONTEXT + 1, CONTEXT)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(0.05),
        )

    def forward(self, x):
        query, key, value = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.think(x)


class GPT(nn.Module):
    def __init__(self, alphabet_size, width=64, heads=4, depth=2):
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width) * 0.1)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, alphabet_size))

    def forward(self, windows):
        """The loss of predicting each next character."""
        inputs, targets = windows[:, :-1], windows[:, 1:]
        logits = self.predict(self.blocks(self.characters(inputs) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
