import torch

from rnnbench.states import map_tensors, tensors_in


def run_rows(step, x, initial, state=None, lengths=None, resets=None):
    """The reference: each row alone, in a Python loop. `initial()` returns the state of one row."""
    outputs, states = [], []
    for row in range(len(x)):
        current = initial() if state is None else map_tensors(lambda tensor, row=row: tensor[row : row + 1], state)
        steps = []
        for index in range(x.shape[1] if lengths is None else lengths[row]):
            is_reset = resets is not None and resets[row, index]
            output, current = step(x[row : row + 1, index], initial() if is_reset else current)
            steps.append(output)
        outputs.append(torch.nn.functional.pad(torch.cat(steps), (0, 0, 0, x.shape[1] - len(steps))))
        states.append(tensors_in(current))
    return torch.stack(outputs), [torch.cat(tensors) for tensors in zip(*states, strict=True)]


def as_step(module):
    """Return `module`, which returns its state, as a function that returns an output and a state."""
    return lambda x, state: (tensors_in(result := module(x, state))[0], result)


def assert_same_results(actual, expected, sources, tolerance=1e-4):
    """Compare two (outputs, state) pairs, and the gradients of a random projection of them."""
    results = []
    for tensors in map(tensors_in, (actual, expected)):
        generator = torch.Generator().manual_seed(0)
        loss = sum((tensor * torch.randn(tensor.shape, generator=generator)).sum() for tensor in tensors)
        trainable = [source for source in sources if source.requires_grad]
        results.append([*tensors, *torch.autograd.grad(loss, trainable, materialize_grads=True, retain_graph=True)])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def draw_masked_batch(width=3):
    """Return x, which is NaN in its padding, with lengths and resets."""
    x, lengths = torch.randn(5, 7, width), torch.tensor([7, 1, 4, 6, 7])
    resets = torch.zeros(5, 7, dtype=torch.bool)
    resets[[0, 0, 0, 1, 2, 2, 3], [2, 3, 6, 0, 1, 5, 5]] = True
    return (
        x.masked_fill(torch.arange(7)[:, None] >= lengths[:, None, None], torch.nan).requires_grad_(),
        lengths,
        resets,
    )
