"""The networks that the PyTorch backend is measured on, each with a batch of inputs."""

import torch
import torchvision
from torch import Tensor, nn

NAMES = "resnet18", "mobilenet_v2", "unet", "transformer"


class UNet(nn.Module):
    def __init__(self, batch_norm: bool = True, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def block(before: int, after: int) -> nn.Module:
            norm = nn.BatchNorm2d if batch_norm else nn.Identity
            layers = [[nn.Conv2d(n, after, 3, padding=1), norm(after), nn.ReLU()] for n in (before, after)]
            return nn.Sequential(*layers[0], *layers[1])

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(width, width // 2, 2, 2) for width in widths[:0:-1])
        self.up = nn.ModuleList(block(width, width // 2) for width in widths[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, down in enumerate(self.down):
            x = down(nn.functional.max_pool2d(x, 2) if level else x)
            skips.append(x)
        for grow, up, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([skip, grow(x)], 1))
        return self.head(x)


class Transformer(nn.Module):
    def __init__(self, words: int = 1000, length: int = 128, width: int = 256, depth: int = 4) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        self.layers = nn.Sequential(
            *[nn.TransformerEncoderLayer(width, 4, 4 * width, 0, "gelu", batch_first=True) for _ in range(depth)]
        )
        self.head = nn.Linear(width, words)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(
            self.layers(self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device)))
        )


def network(name: str, batch: int, side: int | None = None) -> tuple[nn.Module, Tensor]:
    """Any other name is torchvision's. `side` is that of the images, or the length of the texts."""
    torch.manual_seed(0)
    if name == "transformer":
        return Transformer(), torch.randint(1000, (batch, side or 128))
    side = side or (128 if name == "unet" else 224)
    return UNet() if name == "unet" else torchvision.models.get_model(name), torch.randn(batch, 3, side, side)
