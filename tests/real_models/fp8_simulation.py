"""The recipes of docs/scaling.md, applied to the linear modules of a PyTorch model."""

import contextlib

import torch
from transformers.pytorch_utils import Conv1D


def through_e4m3(values, amax):
    scale = 448 / amax.clamp(min=1e-30)
    return (values * scale).float().clamp(-448, 448).to(torch.float8_e4m3fn).to(
        values.dtype
    ) / scale


def through_tiles(values, rows, columns):
    """One scale for each tile of a matrix."""

    def band(part):
        if rows == 1:
            return through_e4m3(part, part.abs().amax(-1, keepdim=True))
        return torch.cat([through_e4m3(tile, tile.abs().max()) for tile in part.split(rows)])

    return torch.cat([band(part) for part in values.split(columns, -1)], -1)


class DelayedSlot:
    """With the default options: the guard on, no margin, and the history's maximum."""

    def __init__(self):
        self.largest = 0.0

    def __call__(self, x):
        amax = x.abs().max()
        fits = self.largest / 64 <= amax <= self.largest
        basis = torch.tensor(self.largest, dtype=x.dtype) if fits else amax
        self.largest = max(self.largest, float(amax))
        return through_e4m3(x, basis)


def activation_cast(recipe, granularity):
    if recipe == "per_token":
        return lambda x: through_tiles(x, 1, 128 if granularity == "block" else x.shape[-1])
    return DelayedSlot() if recipe == "delayed" else lambda x: x


@contextlib.contextmanager
def simulated(layers, recipe, granularity="tensor"):
    """Yields each linear module's activation cast, by name."""
    casts = {}
    with contextlib.ExitStack() as undo:
        for name, module in layers.named_modules():
            if not isinstance(module, torch.nn.Linear | Conv1D):
                continue
            flip = torch.t if isinstance(module, Conv1D) else torch.as_tensor
            weight = flip(module.weight.data)
            tiles = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": (128, 128)}
            undo.callback(setattr, module.weight, "data", module.weight.data)
            module.weight.data = flip(through_tiles(weight, *tiles[granularity])).contiguous()
            cast = casts[name] = activation_cast(recipe, granularity)
            undo.enter_context(module.register_forward_pre_hook(lambda _, a, cast=cast: cast(a[0])))
        yield casts
