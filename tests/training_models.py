"""Two small models that learn in 200 steps, and the loop that trains them."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)))))


class SmallGPT(nn.Module):
    """Called with a `batch`, it returns the loss."""

    VOCABULARY, LENGTH = 48, 16

    def __init__(self, width=32, heads=2, layers=2, dropout=0.0):
        super().__init__()
        self.tokens = nn.Embedding(self.VOCABULARY, width)
        self.places = nn.Embedding(self.LENGTH, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, tokens, targets):
        x = self.tokens(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        logits = F.linear(self.norm(x), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    @classmethod
    def batch(cls, seed, size=8):
        """Each row counts up in steps of 1, 2 or 3, so the next token takes attention to tell."""
        draw = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}
        start, step = (torch.randint(1, end, (size, 1), **draw) for end in (cls.VOCABULARY, 4))
        rows = (start + step * torch.arange(cls.LENGTH + 1, device="cpu")) % cls.VOCABULARY
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def _convolution(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class SmallResNet(nn.Module):
    """Called with a `batch`, it returns the loss."""

    CLASSES, SIDE = 6, 16

    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(_convolution(3, width, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(Residual(width, width, 1), Residual(width, 2 * width, 2))
        self.head = nn.Linear(2 * width, self.CLASSES)

    def forward(self, images, labels):
        return F.cross_entropy(self.head(self.blocks(self.stem(images)).mean((2, 3))), labels)

    @classmethod
    def batch(cls, seed, size=8):
        """Stripes under noise, with a frequency for each class."""
        draw = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}
        labels = torch.randint(cls.CLASSES, (size,), **draw)
        stripes = (0.5 * labels.view(-1, 1, 1, 1) * torch.arange(cls.SIDE, device="cpu")).cos()
        return stripes + torch.randn(size, 3, cls.SIDE, cls.SIDE, **draw), labels


def train(forward, update, optimizer, batches):
    """The loss at each step. `update` is `optimizer.step`, compiled or not."""
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = forward(*batch)
        loss.backward()
        update()
        losses.append(loss.item())
    return torch.tensor(losses)
