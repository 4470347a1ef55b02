"""A small classification task, and the parts of its usual loop."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
X = torch.randn(176, 8)
Y = (X @ torch.randn(8, 3)).argmax(1)
TRAIN, VAL = TensorDataset(X[:128], Y[:128]), TensorDataset(X[128:], Y[128:])
LOADER, VAL_LOADER = DataLoader(TRAIN, 8, shuffle=True), DataLoader(VAL, 16)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2))
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.body(x))


def adam(*modules, lr=1e-3):
    return torch.optim.Adam([p for module in modules for p in module.parameters()], lr)


def epoch(model, optimizer, loss=cross_entropy, after=None, loader=LOADER):
    for x, y in loader:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
        if after:
            after()


@torch.no_grad()
def validate(model):
    right = sum((model(x).argmax(1) == y).sum().item() for x, y in VAL_LOADER)
    print(f"val_acc {right / len(VAL):.3f}")
