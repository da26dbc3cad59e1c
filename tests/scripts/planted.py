"""A tutorial's torchft script. It is right, unless an argument plants a bug in it."""

import os
import sys

import torch
import torchft
from torch import nn

bug, steps = sys.argv[1], int(sys.argv[2])
group = int(os.environ["REPLICA_GROUP_ID"])
torch.manual_seed(0)
points = torch.randn(3, 200, 16, 4)[group]
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
adam = torch.optim.Adam(model.parameters(), 0.02)
schedule = torch.optim.lr_scheduler.StepLR(adam, 1000)  # no comparison of the groups can show it


class Loader:
    position = 0

    def __next__(self):
        self.position += 1
        return points[self.position % len(points)]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


loader = Loader()
owners = {"model": model, "optimizer": adam, "schedule": schedule, "loader": loader}
owners.pop(bug, None)
net, optimizer, current_step = model, adam, lambda: schedule.last_epoch
if bug != "no-torchft":
    manager = torchft.Manager(torchft.ProcessGroupGloo(), None, None, 1)
    for name, owner in owners.items():
        manager.register_state_dict_fn(name, owner.load_state_dict, owner.state_dict)
    net = model if bug == "no-averaging" else torchft.DistributedDataParallel(manager, model)
    optimizer, current_step = torchft.Optimizer(manager, adam), manager.current_step
adam.register_step_post_hook(lambda *_: stepped.append(True))


def train_step():
    stepped.clear()
    optimizer.zero_grad()
    inputs = next(loader)
    loss = (net(inputs) - inputs.sum(1, keepdim=True).tanh()).pow(2).mean()
    loss.backward()
    optimizer.step()
    if stepped:
        schedule.step()
        print(f"loss={loss.item():.5f}")


stepped = []
if bug == "own-count":
    for _ in range(steps):
        train_step()
while bug != "own-count" and current_step() < steps:
    train_step()
