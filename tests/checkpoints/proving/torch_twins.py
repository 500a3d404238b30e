"""The torch halves of `twins`."""

from tests.optional import nn, torch


class OnePlusNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln, self.post, self.drop = nn.LayerNorm(8), OnePlusNorm(), nn.Dropout(0.5)
        self.q, self.k, self.v, self.o = (nn.Linear(8, 8) for _ in range(4))
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        h = self.ln(x)
        x = x + self.o(nn.functional.scaled_dot_product_attention(self.q(h), self.k(h), self.v(h)))
        h = self.post(x)
        return x + self.drop(self.down(nn.functional.gelu(self.gate(h)) * self.up(h)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 5)
        self.layers = nn.Sequential(Block(), Block(), Block())

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)))


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4)
        self.fc = nn.Linear(4 * 3 * 4, 5)

    def forward(self, x):
        return self.fc(self.bn(self.conv(x)).relu().flatten(1))


class TwoHeads(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.a, self.b, self.end = nn.Linear(5, 4), nn.Linear(5, 4), end

    def forward(self, x):
        return self.end(self.a(x), self.b(x))
