"""A script that resumes exactly, and the classic ways to spoil it."""

RIGHT = """
import os, signal, sys
import torch

torch.manual_seed(0)
points = torch.randn(40, 4)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 8)
path, start, told = f"{sys.argv[1]}/last.pt", 0, []
signal.signal(signal.SIGTERM, lambda *_: told.append(True))
if os.path.exists(path):
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    torch.set_rng_state(saved["generator"])
    start = saved["step"]
rows = [step % 10 for step in range(start, 30)]
for step, row in zip(range(start, 30), rows):
    optimizer.zero_grad()
    model(points[4 * row : 4 * row + 4]).square().mean().backward()
    optimizer.step()
    scheduler.step()
    if step % 3 == 2 or told:
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        saved = {name: part.state_dict() for name, part in parts.items()}
        saved |= {"generator": torch.get_rng_state(), "step": step + 1}
        torch.save(saved, path + ".new")
        os.replace(path + ".new", path)
    if told:
        break
"""

# What to replace, with what, the fault that shows it, and what the drill must say.
MISTAKES = {
    "optimizer": (
        'optimizer.load_state_dict(saved["optimizer"])',
        'optimizer.param_groups[0]["lr"] = saved["scheduler"]["_last_lr"][0]',
        "kill",
        "the optimizer's state was not restored",
    ),
    "scheduler": (
        'scheduler.load_state_dict(saved["scheduler"])',
        "pass",
        "kill",
        "the learning rate was not restored",
    ),
    "generator": (
        'torch.set_rng_state(saved["generator"])',
        "pass",
        "kill",
        "torch's random generator was not restored",
    ),
    "data": (
        "[step % 10 for",
        "[(step - start) % 10 for",
        "kill",
        "the data order was not restored",
    ),
    "no resume": ("if os.path.exists(path):", "if False:", "kill", "it began again at step 0"),
    "half precision": (
        'model.load_state_dict(saved["model"])',
        "model.load_state_dict({k: v.half() for k, v in saved['model'].items()})",
        "kill",
        "the weights were not restored exactly",
    ),
    "overwriting": ('path + ".new"', "path", "kill-during-save", "rank 0 raised"),
}
