"""The loop in one process, against a plain PyTorch loop, and with scripts that misuse it."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from ftjobs.loop import Loop
from ftjobs.loop._feed import moved

POINTS = torch.arange(92.0).sin().view(23, 4)
DATA = TensorDataset(POINTS, POINTS.sum(1, keepdim=True))


def loss_of(model, points, targets):
    return (model(points) - targets).pow(2).mean()


def make(model=None, **options):
    torch.manual_seed(0)
    model = model or nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model, optimizer, Loop(model, optimizer, **options)


def steps_of(loop, dataset=DATA, **options):
    usual = {"batch_size": 10, "micro_batch_size": 4, "epochs": 2, "shuffle": False}
    return loop.steps(dataset, **usual | options)


class Twice(nn.Module):
    """Reentrant checkpointing gives its layer a gradient twice in one backward pass."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, points):
        hidden = points.clone().requires_grad_()
        for _ in range(2):
            hidden = checkpoint(self.layer, hidden, use_reentrant=True)
        return hidden.sum(1, keepdim=True)


def channels_last():
    layers = nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.Flatten(), nn.Linear(3, 1)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kind", ["plain", "twice", "channels-last", "compiled", "jumps", "tokens"])
def test_the_gradient_is_the_whole_batchs(kind, exact):
    model, optimizer, loop = make(
        {"twice": Twice, "channels-last": channels_last}.get(kind, list)(), exact=exact
    )
    forward = torch.compile(model, backend="aot_eager") if kind == "compiled" else model
    batches = [*DataLoader(DATA, 10)] * 2
    for step, (points, targets) in zip(steps_of(loop), batches, strict=True):
        factor = [1, 1e9, 1e-20][step.number % 3] if kind == "jumps" else 1
        reference = copy.deepcopy(model)
        reference.zero_grad()
        counts = targets[:, 0] > (0 if kind == "tokens" else -9)
        (expected := factor * loss_of(reference, points[counts], targets[counts])).backward()
        for own_points, own_targets in step:
            optimizer.zero_grad()  # a habit that must do no harm
            kept = own_targets[:, 0] > (0 if kind == "tokens" else -9)
            loss = factor * loss_of(forward, own_points[kept], own_targets[kept])
            step.backward(loss, weight=kept.sum() if kind == "tokens" else None)
        assert (step.loss, step.epoch) == (pytest.approx(expected.item(), 1e-5), step.number // 4)
        for own, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(own.grad / factor, theirs.grad / factor)
            assert own.grad.stride() == own.stride() or own.is_contiguous()
            own.grad /= factor * 10
        optimizer.step()
    assert loop.is_leader


def test_an_exact_sum_of_bfloat16_rounds_only_once():
    model, _, loop = make(nn.Linear(1, 1, bias=False).bfloat16(), exact=True)
    for step in steps_of(
        loop, torch.ones(512, 1).bfloat16(), batch_size=512, micro_batch_size=1, epochs=1
    ):
        for ones in step:
            step.backward(model(ones).mean())
    assert model.weight.grad.item() == 1  # summed in bfloat16, it stalls at 0.5


def test_buffers_follow_each_steps_first_micro_batch():
    model, _, loop = make(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)))
    reference = nn.BatchNorm1d(4)
    for step in steps_of(loop, max_steps=2):
        for batch in step:
            step.backward(loss_of(model, *batch))
        reference(POINTS[10 * step.number - 10 :][:4])
    torch.testing.assert_close(dict(model[0].named_buffers()), dict(reference.named_buffers()))


def test_a_layer_can_thaw_at_the_start_of_a_step_and_stop_ends_the_loop(tmp_path):
    model, _, loop = make(nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)))
    for step in steps_of(loop, epochs=None):
        model[0].requires_grad_(step.number > 1)
        reference = copy.deepcopy(model)
        for batch in step:
            step.backward(loss_of(model, *batch))
        if step.number == 2:
            loop.stop()
    reference.zero_grad()
    loss_of(reference, *DATA[10:20]).backward()
    torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad)
    loop.save({"step": step.number}, file := tmp_path / "new" / "final.pt")
    assert torch.load(file) == {"step": 2} and len([*file.parent.iterdir()]) == 1


MISUSES = {
    "for b in step: pass": "got no step.backward",
    "for b in step: loss_of(model, *b).backward()": "in place of loss.backward",
    "for b in step: step.backward(loss_of(model, *b)); break": "the next step can begin only after",
    "for b in step: step.backward(loss_of(model, *b)); optimizer.step()": r"call optimizer\.step",
    "for b in step: [step.backward(loss_of(model, *b)) for _ in 'ab']": "once for each micro-batch",
    "for b in step: step.backward(model(b[0]))": "mean loss",
    "for b in step: step.backward(loss_of(model, *b), weight=-1)": "0 or more",
    "pass": "the next step can begin only after",
    "step.loss": "step.loss is known only after",
    "iter(step), iter(step)": "only once",
    "step.log(name='text')": "single numbers",
    "steps_of(loop)": "call loop.steps.. once",
}


@pytest.mark.parametrize(("code", "message"), MISUSES.items())
def test_a_misuse_is_named(code, message):
    model, optimizer, loop = make()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        for step in steps_of(loop):
            exec(
                code,
                globals() | {"model": model, "optimizer": optimizer, "loop": loop, "step": step},
            )
    torch.testing.assert_close(model.state_dict(), before)


REFUSALS = {
    "make(nn.Linear(1, 1).double(), exact=True)": "weight cannot be exact, because a float64",
    "make(nn.DataParallel(nn.Linear(1, 1)))": "is wrapped in DataParallel",
    "make(nn.Embedding(2, 2, max_norm=1))": "has a max_norm",
    "make(nn.LazyLinear(2))": "has no shape yet",
    "make(nn.Linear(1, 1).requires_grad_(False))": "nothing to train",
    "make(state={'model': nn.Identity()})": "cannot have the name 'model'",
    "make(state={'best': 0.5})": "best is a float, which lacks state_dict",
    "steps_of(make()[2], iter(DATA))": "__len__ and __getitem__",
    "steps_of(make()[2], DataLoader(DATA))": "makes the DataLoader itself",
    "steps_of(make()[2], [])": "is empty",
    "steps_of(make()[2], batch_size=2.5)": "batch_size must be an int",
    "steps_of(make()[2], micro_batch_size=0)": "1 or more",
    "steps_of(make()[2], batch_size=99, drop_last=True)": "leaves no batch",
}


@pytest.mark.parametrize(("code", "message"), REFUSALS.items())
def test_what_cannot_work_is_refused_at_once(code, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(code)


def test_sparse_gradients_are_refused():
    model, _, loop = make(nn.Embedding(3, 2, sparse=True))
    step = next(steps := steps_of(loop, torch.arange(3)))
    with pytest.raises(TypeError, match="remove `sparse=True`"):
        step.backward(model(next(iter(step))).sum())
    steps.close()


def test_a_batch_of_any_shape_reaches_the_device():
    pair = torch.ones(2).max(0)
    batch = moved({"a": [torch.ones(1), "text"], "b": pair}, torch.device("meta"))
    assert batch["a"][0].is_meta and batch["a"][1] == "text" and batch["b"].values.is_meta
