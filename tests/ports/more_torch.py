"""The plain torch halves of `more_pairs`. Without torch, importing this skips the test."""

from tests.optional import nn, torch

F = nn.functional


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 5, padding=2)
        self.conv2 = nn.Conv2d(6, 8, 5)
        self.fc1 = nn.Linear(8 * 2 * 3, 32)
        self.fc2 = nn.Linear(32, 32)
        self.fc3 = nn.Linear(32, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.flatten(1))))))


class BasicBlock(nn.Module):
    def __init__(self, inplanes, planes, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inplanes, planes, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(planes)
        self.conv2 = nn.Conv2d(planes, planes, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.downsample = None
        if stride != 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inplanes, planes, 1, stride, bias=False), nn.BatchNorm2d(planes)
            )

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(out + (x if self.downsample is None else self.downsample(x)))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(8)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(BasicBlock(8, 8), BasicBlock(8, 8))
        self.layer2 = nn.Sequential(BasicBlock(8, 16, 2), BasicBlock(16, 16))
        self.fc = nn.Linear(16, 10)

    def forward(self, x):
        x = self.maxpool(F.relu(self.bn1(self.conv1(x))))
        return self.fc(self.layer2(self.layer1(x)).mean((2, 3)))


def conv_bn(cin, cout, kernel, stride=1, groups=1, activation=nn.Hardswish):
    conv = nn.Conv2d(cin, cout, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(cout, eps=1e-3), activation())


class SqueezeExcitation(nn.Module):
    def __init__(self, channels, squeezed):
        super().__init__()
        self.fc1 = nn.Conv2d(channels, squeezed, 1)
        self.fc2 = nn.Conv2d(squeezed, channels, 1)

    def forward(self, x):
        return x * F.hardsigmoid(self.fc2(F.relu(self.fc1(x.mean((2, 3), keepdim=True)))))


class InvertedResidual(nn.Module):
    def __init__(self, channels, expanded):
        super().__init__()
        self.block = nn.Sequential(
            conv_bn(channels, expanded, 1),
            conv_bn(expanded, expanded, 3, groups=expanded),
            SqueezeExcitation(expanded, 8),
            conv_bn(expanded, channels, 1, activation=nn.Identity),
        )

    def forward(self, x):
        return x + self.block(x)


class MobileNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            conv_bn(3, 8, 3, stride=2), InvertedResidual(8, 24), InvertedResidual(8, 24)
        )
        self.classifier = nn.Sequential(
            nn.Linear(8, 16), nn.Hardswish(), nn.Dropout(0.2), nn.Linear(16, 10)
        )

    def forward(self, x):
        return self.classifier(self.features(x).mean((2, 3)))


def double_conv(cin, cout):
    return nn.Sequential(
        nn.Conv2d(cin, cout, 3, padding=1),
        nn.GroupNorm(2, cout),
        nn.SiLU(),
        nn.Conv2d(cout, cout, 3, padding=1),
        nn.GroupNorm(2, cout),
        nn.SiLU(),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc1 = double_conv(3, 8)
        self.enc2 = double_conv(8, 16)
        self.bottleneck = double_conv(16, 16)
        self.up2 = nn.ConvTranspose2d(16, 16, 2, stride=2)
        self.dec2 = double_conv(32, 16)
        self.up1 = nn.ConvTranspose2d(16, 8, 4, stride=2, padding=1)
        self.dec1 = double_conv(16, 8)
        self.outc = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        e1 = self.enc1(x)
        e2 = self.enc2(F.max_pool2d(e1, 2))
        x = self.bottleneck(F.max_pool2d(e2, 2))
        x = self.dec2(torch.cat([e2, self.up2(x)], 1))
        return self.outc(self.dec1(torch.cat([e1, self.up1(x)], 1)))


class AudioNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.frontend = nn.Sequential(nn.Conv1d(1, 16, 9, 4), nn.GroupNorm(4, 16), nn.GELU())
        self.convs = nn.ModuleList(nn.Conv1d(16, 16, 3, padding=d, dilation=d) for d in (1, 2, 4))
        self.proj = nn.Linear(16, 16)
        self.classifier = nn.Linear(16, 5)

    def forward(self, wave):
        x = self.frontend(wave.unsqueeze(1))
        for conv in self.convs:
            x = x + F.gelu(conv(x))
        return self.classifier(torch.tanh(self.proj(x.mean(-1))))


class LSTMTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(50, 12)
        self.lstm = nn.LSTM(12, 12, num_layers=2, bidirectional=True, batch_first=True)
        self.hidden2tag = nn.Linear(24, 7)

    def forward(self, ids):
        return self.hidden2tag(self.lstm(self.word_embeddings(ids))[0])


class GRUForecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 16, num_layers=2, batch_first=True)
        self.fc = nn.Linear(16, 3)

    def forward(self, x):
        return self.fc(self.gru(x)[0][:, -1])


class CharRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Embedding(50, 16)
        self.rnn = nn.RNN(16, 16, num_layers=2, batch_first=True)
        self.decoder = nn.Linear(16, 50)

    def forward(self, ids):
        return self.decoder(self.rnn(self.encoder(ids))[0])


class TextTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 16)
        self.pos_embedding = nn.Parameter(torch.zeros(1, 12, 16))
        layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
        self.transformer_encoder = nn.TransformerEncoder(layer, 3, nn.LayerNorm(16))
        self.fc = nn.Linear(16, 5)

    def forward(self, ids):
        x = self.embedding(ids) + self.pos_embedding[:, : ids.shape[1]]
        return self.fc(self.transformer_encoder(x))


def feed_forward(dim, hidden):
    return nn.Sequential(nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, dim))


class MixerBlock(nn.Module):
    def __init__(self, tokens, dim):
        super().__init__()
        self.norm1 = nn.LayerNorm(dim)
        self.mlp_tokens = feed_forward(tokens, 16)
        self.norm2 = nn.LayerNorm(dim)
        self.mlp_channels = feed_forward(dim, 32)

    def forward(self, x):
        x = x + self.mlp_tokens(self.norm1(x).mT).mT
        return x + self.mlp_channels(self.norm2(x))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed = nn.Conv2d(3, 16, 3, 3)
        self.blocks = nn.Sequential(*(MixerBlock(16, 16) for _ in range(3)))
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.patch_embed(x).flatten(2).mT)).mean(1))


class DeepMLP(nn.Sequential):
    def __init__(self):
        super().__init__()
        for _ in range(11):
            self.extend([nn.Linear(16, 16), nn.Tanh()])
        self.append(nn.Linear(16, 16))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_proj = nn.Linear(8, 16)
        self.gate = nn.Linear(16, 4)
        self.experts = nn.ModuleList(feed_forward(16, 16) for _ in range(4))
        self.output_proj = nn.Linear(16, 3)

    def forward(self, x):
        x = F.relu(self.input_proj(x))
        weights = self.gate(x).softmax(-1)
        mixed = sum(weights[:, i, None] * expert(x) for i, expert in enumerate(self.experts))
        return self.output_proj(x + mixed)
