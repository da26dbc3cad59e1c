"""A DDP script whose backward pass spends 70 ms in each of eight layers, of 4 MB each."""

import hashlib
import os
import time
from datetime import timedelta

import torch
import torchft

torch.manual_seed(0)
layers = [torch.nn.Linear(1024, 1024) for _ in range(8)]
for layer in layers:
    layer.register_full_backward_pre_hook(lambda *_: time.sleep(0.07))
model = torch.nn.Sequential(*layers)
group = os.environ["REPLICA_GROUP_ID"]
manager = torchft.Manager(
    torchft.ProcessGroupGloo(timedelta(seconds=60)),
    model.load_state_dict,
    model.state_dict,
    min_replica_size=2,
    replica_id=group,
    init_sync=False,
)
ddp = torchft.DistributedDataParallel(manager, model, bucket_cap_mb=4)
optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.1))
while (step := manager.current_step()) < 25:
    optimizer.zero_grad()
    torch.manual_seed(100 * step + int(group))
    ddp(torch.randn(4, 1024, requires_grad=True)).square().mean().backward()
    optimizer.step()
    if manager.current_step() > step:
        print(f"commit {step + 1} none {time.time():.4f}", flush=True)
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
print(f"weights {hashlib.sha256(weights.numpy().data).hexdigest()[:12]}", flush=True)
