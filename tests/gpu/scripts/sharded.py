"""FSDP2, which computes in bfloat16."""

import rig
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

device = rig.begin()
torch.get_device_module(device).set_device(device)
rig.join_ranks()
mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
model = rig.network().to(device)
model[1] = torch.nn.LayerNorm(rig.WIDTH, device=device)
for part in (model[3], model):
    fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(40):
    rig.error(model, torch.randn(16, 4, device=device)).backward()
    optimizer.step()
    optimizer.zero_grad()
    rig.end_step()
rig.report(model)
dist.destroy_process_group()
