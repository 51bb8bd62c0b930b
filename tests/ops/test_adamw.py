"""8-bit AdamW against bitsandbytes, and against torch's AdamW in fp32."""

import subprocess

import torch
from bitsandbytes import functional
from bitsandbytes.optim import AdamW8bit

from harness import probe

RATE, DECAY = 3e-3, 0.1


def train_ours(start, loss_of, steps, rate=RATE, decay=DECAY):
    command = [probe("adamw"), str(len(start)), str(rate), str(decay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(start.numpy().tobytes())
        weights = start.clone()
        for step in range(steps):
            loss_of(weights.requires_grad_(), step).backward()
            process.stdin.write(weights.grad.numpy().tobytes())
            process.stdin.flush()
            answer = bytearray(process.stdout.read(start.nbytes))
            weights = torch.frombuffer(answer, dtype=torch.float32)
    return weights


def train_theirs(optimizer_type, start, loss_of, steps):
    weights = torch.nn.Parameter(start.clone())
    optimizer = optimizer_type([weights], lr=RATE, weight_decay=DECAY)
    for step in range(steps):
        loss_of(weights, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights.detach()


def through_eight_bits(moment, signed):
    book = functional.create_dynamic_map(signed)
    blocks = moment.view(-1, 256)
    scales = blocks.abs().amax(1, keepdim=True)
    codes = ((blocks / scales)[..., None] - book).abs().argmin(-1)
    codes -= ((blocks < 0) & (book[codes] == 0)).long()
    return (book[codes] * scales).flatten()


def test_each_step_follows_the_rules_of_bitsandbytes_cuda_kernel():
    """Its CPU kernel differs in two: it decays first, and lets a small negative mean become 0."""
    torch.manual_seed(0)
    rate, decay = 0.1, 0.5
    start = torch.randn(4096)
    gradients = torch.randn(5, 4096) * 10 ** (-9 * torch.rand(4096))
    weights, mean, square = start, 0, 0
    for step, gradient in enumerate(gradients, 1):
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * gradient**2
        direction = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
        weights = (weights - rate * direction) * (1 - rate * decay)
        mean, square = through_eight_bits(mean, True), through_eight_bits(square, False)

    ours = train_ours(start, lambda w, step: w @ gradients[step], 5, rate, decay)
    # A moment that lies between two codes may go either way.
    assert torch.isclose(ours, weights, rtol=1e-5, atol=1e-5).float().mean() > 0.999


def test_a_classifier_learns_as_with_bitsandbytes_and_with_fp32_moments():
    torch.manual_seed(0)
    steps, width, classes = 300, 129, 65
    inputs = torch.randn(steps + 20, 128, width) * torch.logspace(-1.5, 0.5, width)
    logits = inputs @ torch.randn(width, classes) * 0.3
    labels = torch.distributions.Categorical(logits=logits).sample()

    def loss_of(weights, step):
        guesses = inputs[step].flatten(0, -2) @ weights.view(width, classes)
        return torch.nn.functional.cross_entropy(guesses, labels[step].flatten())

    start, held_out = torch.randn(width * classes) * 0.02, slice(steps, None)
    ours = train_ours(start, loss_of, steps)
    assert loss_of(ours, held_out) < 0.5 * loss_of(start, held_out)
    for optimizer_type in (AdamW8bit, torch.optim.AdamW):
        theirs = train_theirs(optimizer_type, start, loss_of, steps)
        assert abs(loss_of(ours, held_out) / loss_of(theirs, held_out) - 1) < 0.01
        assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()
