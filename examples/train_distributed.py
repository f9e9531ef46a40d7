"""Trains with snug under DistributedDataParallel, each rank on its own share of a batch.

    torchrun --nproc-per-node 2 examples/train_distributed.py

On several machines, add torchrun's --nnodes and --rdzv-endpoint.
"""

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 32, 3), nn.GELU(), nn.Conv2d(32, 32, 3), nn.GELU())
        self.head = nn.Sequential(nn.Linear(32, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 3))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images).mean((2, 3)))


def problem() -> tuple[nn.Module, Tensor, Tensor]:
    """A model, and images labelled with their brightest channel."""
    torch.manual_seed(0)
    images = torch.randn(48, 3, 16, 16) + torch.randn(48, 3, 1, 1)
    return Classifier(), images, images.mean((2, 3)).argmax(1)


def train(model: nn.Module, images: Tensor, labels: Tensor, steps: int) -> float:
    share = slice(distributed.get_rank(), None, distributed.get_world_size())
    run = torch.compile(DistributedDataParallel(model), backend="snug")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(run(images[share]), labels[share])
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    print(f"rank {distributed.get_rank()}: loss {train(*problem(), steps=100):.3f}")
    distributed.destroy_process_group()
