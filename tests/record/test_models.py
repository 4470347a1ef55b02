"""What the record says of the model, the optimizer's groups and saves, from one run."""

from pathlib import Path

from support import column, events, explog, write

SCRIPT = """
    import pathlib, safetensors.torch, torch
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
        if step == 1:
            with open("1.safetensors", "wb") as file:
                file.write(safetensors.torch.save(model.state_dict()))
        else:
            data = safetensors.torch.save(model.state_dict())
            pathlib.Path(f"{step}.safetensors").write_bytes(data)
"""


def test_the_whole_model_each_groups_rate_and_weights_written_as_bytes():
    explog("run", "--name=e", write("t.py", SCRIPT))
    models = [facts["models"] for facts in events("e.log", "facts") if "models" in facts]
    assert models[-1] == [{"class": "Scorer", "parameters": 16, "trainable": 16}]
    assert column("e.log", "lr") == [0, 0, 0]
    assert column("e.log", "lr_group2") == [0.08, 0.04, 0.02]
    assert "lr_group3" not in Path("e.log").read_text()
    saves = events("e.log", "checkpoint")
    size = Path("1.safetensors").stat().st_size
    found = [(Path(each["path"]).name, each["step"], each["bytes"]) for each in saves]
    assert found == [(f"{step}.safetensors", step, size) for step in (1, 2, 3)]
