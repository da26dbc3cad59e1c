"""Ten steps with a GradScaler whose first scales overflow a half-precision gradient of 1."""

import torch
import torchft

weight = torch.nn.Parameter(torch.zeros(4))
optimizer = torch.optim.SGD([weight], lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(),
    state_dict=lambda: weight.data.clone(),
    load_state_dict=weight.data.copy_,
    min_replica_size=1,
)
while manager.current_step() < 10:
    manager.start_quorum()
    optimizer.zero_grad()
    scaler.scale(weight.half().float().sum()).backward()
    manager.allreduce(weight.grad).wait()
    if manager.should_commit():
        scaler.step(optimizer)
        scaler.update()
        print(f"scale {scaler.get_scale()}")
manager.shutdown()
