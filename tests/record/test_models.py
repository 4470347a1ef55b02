"""What the record says of the model, the optimizer's groups and saves, from one run."""

from support import events, explog, write

SCRIPT = """
    import torch
    class Scorer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2, bias=False)
            self.mix = torch.nn.Parameter(torch.ones(2))
        def objective(self, x):
            return (self.left(x) * self.mix * self.right(x)).pow(2).mean()
    model = Scorer()
    holder = torch.nn.ModuleList([model, torch.nn.Linear(1, 1)])
    rates = {model.left: 0.0, model.right: 0.08}
    groups = [{"params": part.parameters(), "lr": lr} for part, lr in rates.items()]
    optimizer = torch.optim.SGD([*groups, {"params": [model.mix]}], 0.0)
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(1, 4):
        optimizer.zero_grad()
        model.objective(torch.ones(4, 3)).backward()
        optimizer.step()
        halving.step()
"""


def test_a_model_that_is_used_through_a_method_is_one_model():
    explog("run", "--name=e", write("t.py", SCRIPT))
    models = [facts["models"] for facts in events("e.log", "facts") if "models" in facts]
    assert models[-1] == [{"class": "Scorer", "parameters": 16, "trainable": 16}]
