"""tqdm, a plateau scheduler, a copy of the best model and early stopping."""

import copy

import torch
import toy
from torch.utils.data import DataLoader
from tqdm import tqdm, trange

toy.seed()
loader = DataLoader(toy.Noisy(), 8, shuffle=True, generator=torch.Generator().manual_seed(1))
model = toy.network()
optimizer = torch.optim.Adam(model.parameters(), 0.2)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
best, best_model, alias, patience = 1e9, None, None, 0
for epoch in trange(12):
    model.train()
    bar = tqdm(enumerate(loader), total=len(loader))
    for index, batch in bar:
        bar.set_postfix(loss=toy.update(model, optimizer, *batch) + index)
    model.eval()
    score = toy.error(model, *toy.points(16)).item() + epoch
    scheduler.step(score)
    if score < best:
        best, best_model, patience = score, copy.deepcopy(model), 0
        alias = model.state_dict()
    elif (patience := patience + 1) > 3:
        break
toy.report(model, best_model, epoch, alias["0.weight"])
