"""Learn to predict the next character of the Python language reference, which ships with Python."""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import DataLoader

CONTEXT = 12


@torch.no_grad()
def validate(model, loader, criterion):
    model.eval()
    loss = correct = 0
    for batch in loader:
        context, target = batch[:, :-1], batch[:, -1]
        logits = model(context)
        loss += criterion(logits, target).item() * len(target)
        correct += (logits.argmax(1) == target).sum().item()
    model.train()
    return loss / len(loader.dataset), correct / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--characters", type=int, default=160_000, help="how much text to use")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--checkpoint", default="model.pt")
    args = parser.parse_args()

    torch.manual_seed(0)
    text = " ".join(" ".join(topics.values()).split())[: args.characters]
    codes = torch.tensor(list(text.encode("ascii", "replace")))
    windows = codes.unfold(0, CONTEXT + 1, 1)  # Each is a context and the character that follows.
    split = len(windows) * 19 // 20
    training = DataLoader(windows[:split], args.batch_size, shuffle=True)
    validation = DataLoader(windows[split:], args.batch_size)

    model = nn.Sequential(
        nn.Embedding(128, 32),
        nn.Flatten(),
        nn.Linear(CONTEXT * 32, 512),
        nn.GELU(),
        nn.Linear(512, 128),
    )
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(training))

    for epoch in range(1, args.epochs + 1):
        for batch in training:
            context, target = batch[:, :-1], batch[:, -1]
            optimizer.zero_grad()
            criterion(model(context), target).backward()
            optimizer.step()
            schedule.step()
        loss, accuracy = validate(model, validation, criterion)
        print(f"epoch {epoch}: val_loss {loss:.3f}, val_acc {accuracy:.3f}")
        torch.save(model.state_dict(), args.checkpoint)


if __name__ == "__main__":
    main()
