"""A few steps of DistributedDataParallel over NCCL. It knows nothing of vrampool."""

import json
import sys
from pathlib import Path

import torch
from torch import distributed, nn

torch.cuda.set_device(0)
distributed.init_process_group("nccl")
torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256)).cuda()
model = nn.parallel.DistributedDataParallel(layers, device_ids=[0])
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
batch = torch.randn(64, 256).cuda()

losses = []
for _ in range(3):
    optimiser.zero_grad()
    loss = nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimiser.step()
    total = loss.detach().clone()
    distributed.all_reduce(total)
    losses.append(total.item())

Path(sys.argv[1]).write_text(json.dumps(losses))
distributed.destroy_process_group()
