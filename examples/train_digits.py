"""Trains a small CNN on scikit-learn's digits, in eager mode and with snug, and prints both accuracies."""

import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn


def block(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU())


def accuracy(backend: str | None, epochs: int = 10) -> float:
    digits = load_digits()
    parts = train_test_split(digits.images[:, None].astype("float32") / 16, digits.target, random_state=0)
    images, test_images, labels, test_labels = map(torch.from_numpy, parts)

    torch.manual_seed(0)
    model = nn.Sequential(block(1, 32), block(32, 64), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(1024, 10))
    run = torch.compile(model, backend=backend) if backend else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(run(images[batch]), labels[batch]).backward()
            optimizer.step()

    model.eval()
    with torch.no_grad():
        return (run(test_images).argmax(1) == test_labels).float().mean().item()


if __name__ == "__main__":
    for backend in None, "snug":
        start = time.perf_counter()
        print(f"{backend or 'eager'}: {accuracy(backend):.1%} right, in {time.perf_counter() - start:.1f} s")
