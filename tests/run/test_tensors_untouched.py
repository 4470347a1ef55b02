"""explog holds no reference to the script's tensors, not even a weak one: torch refuses those."""

from support import column, events, explog, write

SWAPS = """
    import gc, os, sys, torch
    gc.disable()
    torch.__future__.set_swap_module_params_on_conversion(True)
    model, start = torch.nn.Linear(4, 1), 0
    if os.path.exists("2.pt"):
        torch.load("14.pt")  # It only looks at this one, whose memory is then used again.
        state, start = torch.load("2.pt"), 2
        model.load_state_dict(state, strict=False, assign=True)
        model.double().float()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(start + 1, 15):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).pow(2).mean().backward()
        optimizer.step()
        if step > int(sys.argv[1]):
            model.double().float()
        if step in (2, 14):
            sparse = torch.eye(2).to_sparse()
            torch.save({"mask": sparse, **dict(model.named_parameters())}, f"{step}.pt")
"""


def test_parameters_can_be_swapped_after_a_load_and_while_profiling():
    for first_swap in (12, 0):  # The profiler has seen whole steps by then, or none.
        explog("run", "--name=a", "--append", "--profile", write("train.py", SWAPS), first_swap)
    assert column("a.log", "cumulative_batch_count") == [*range(1, 15), *range(3, 15)]
    facts = {name: value for each in events("a.log", "facts") for name, value in each.items()}
    assert facts["profile"]["flops_per_step"] == 128
    assert not [note for note in facts.get("notes", []) if "fault" in note or "checkpoint" in note]
