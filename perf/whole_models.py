"""The examples' GPT-2, ResNet-18 and transformer, on random weights, against PyTorch eager."""

import functools
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from perf.harness import assert_close
from perf.programs import example, times_of
from perf.worker import started


def _race(run, ours, theirs, targets):
    with started(run, {"actop": ours, "PyTorch": theirs}) as workers:
        for cell, least in targets.items():
            run.speedup(cell.title, times_of(run, workers, cell), "PyTorch", least=least)


@functools.cache
def _gpt2(width, words):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=words, n_embd=width, n_layer=6, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)


class Text(NamedTuple):
    """Both sides pick the likeliest token, but go on with a given one, so that they stay alike."""

    prompt: int
    count: int
    bits: int
    sizes: tuple[int, int]  # distilgpt2's width and vocabulary, or less

    @property
    def title(self):
        return f"{self.prompt} + {self.count} tokens, {self.bits} bits"

    def arrays(self):
        tokens = np.random.default_rng(0).integers(self.sizes[1], size=self.prompt + self.count)
        return np.split(tokens, [self.prompt])

    def checker(self, arrays):
        expected = _generate_in_torch(self, arrays)[0][0]()
        tolerance = {32: 1e-4, 16: 2e-3, 8: 0.03, 4: 0.4}[self.bits]
        return lambda _, logits: assert_close(logits, expected, tolerance)


def _generate_in_actop(cell, arrays):
    own, (prompt, given) = example("generate_text"), arrays
    checkpoint = {k: v.numpy() for k, v in _gpt2(*cell.sizes).transformer.state_dict().items()}
    weights = own["prepare"](checkpoint, cell.bits)

    def generate():
        latest, remaining = [], iter(given)

        def choose(logits):
            latest[:] = logits, logits.argmax()
            return next(remaining)

        list(own["generate"](weights, prompt, cell.count, choose))
        return latest[0]

    return [generate], np.asarray


def _generate_in_torch(cell, arrays):
    import torch

    model, (prompt, given) = _gpt2(*cell.sizes), map(torch.from_numpy, arrays)

    @torch.inference_mode()
    def generate():  # a loop of its own spares the model the checks of `generate`
        cache = None
        for tokens in [prompt[None], *given[:-1, None, None]]:
            logits, cache = model(tokens, cache, logits_to_keep=1)[:2]
            logits.argmax()
        return logits[0, 0]

    return [generate], np.asarray


def generation(run):
    """distilgpt2 adds 32 tokens, or reads 900, against Hugging Face's in float32."""
    sizes = run.size((768, 50257), (48, 100))
    targets = {32: 1.5, 16: None, 8: 3.5, 4: None}
    cells = {Text(8, run.size(32, 2), bits, sizes): least for bits, least in targets.items()}
    cells[Text(run.size(900, 20), 1, 32, sizes)] = 1.6
    _race(run, _generate_in_actop, _generate_in_torch, cells)


@functools.cache
def _resnet18(width):
    """The convolutions by timm's names, with their batch norms folded in."""
    shapes = {"conv1": (width, 3, 7, 7), "fc": (1000, 8 * width)}
    for stage in (1, 2, 3, 4):
        outputs, inputs = width << stage - 1, width << max(stage - 2, 0)
        for name in ("0.conv1", "0.conv2", "1.conv1", "1.conv2"):
            shapes[f"layer{stage}.{name}"] = outputs, inputs if name == "0.conv1" else outputs, 3, 3
        if stage > 1:
            shapes[f"layer{stage}.0.downsample.0"] = outputs, inputs, 1, 1
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    return {k: (normal(s) / float(np.prod(s[1:])) ** 0.5, normal(s[0])) for k, s in shapes.items()}


class Images(NamedTuple):
    batch: int
    side: int
    width: int

    @property
    def title(self):
        return f"batch {self.batch}"

    def arrays(self):
        shape = self.batch, self.side, self.side, 3
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def checker(self, images):
        expected = _classify_in_torch(self, images)[0][0]()
        return lambda _, logits: assert_close(logits, expected, 1e-4)


def _classify_in_actop(cell, images):
    return [partial(example("classify_image")["logits"], _resnet18(cell.width), images)], np.asarray


def _classify_in_torch(cell, images):
    import torch
    import torch.nn.functional as F

    layers = {k: list(map(torch.tensor, pair)) for k, pair in _resnet18(cell.width).items()}
    for pair in (pair for name, pair in layers.items() if name != "fc"):
        pair[0] = pair[0].contiguous(memory_format=torch.channels_last)

    @torch.inference_mode()
    def logits(x):
        x = F.max_pool2d(F.conv2d(x, *layers["conv1"], 2, 3).relu_(), 3, 2, 1)
        for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
            shortcut = layers.get(f"{block}.downsample.0")
            h = F.conv2d(x, *layers[f"{block}.conv1"], 2 if shortcut else 1, 1).relu_()
            x = F.conv2d(x, *shortcut, 2) if shortcut else x
            x = F.conv2d(h, *layers[f"{block}.conv2"], 1, 1).add_(x).relu_()
        return F.linear(x.mean((2, 3)), *layers["fc"])

    return [partial(logits, torch.tensor(images).permute(0, 3, 1, 2))], np.asarray


def resnet(run):
    """ResNet-18 on 224² images, against PyTorch with folded batch norms and channels last."""
    cells = run.size([Images(1, 224, 64), Images(16, 224, 64)], [Images(1, 8, 4)])
    _race(run, _classify_in_actop, _classify_in_torch, dict.fromkeys(cells, 1.25))


class Batch(NamedTuple):
    rows: int

    @property
    def title(self):
        return f"batch {self.rows}"

    def arrays(self):
        own, rng = example("train_transformer"), np.random.default_rng(0)
        return rng.integers(256, size=(self.rows, own["LENGTH"] + 1), dtype="u1"), own["initial"](
            rng
        )

    def checker(self, arrays):
        """The first call gives the loss after two updates, so it checks the whole step."""
        (step,), read = _train_in_torch(self, arrays)
        expected = read(step())
        return lambda _, loss: assert_close(loss, expected, 1e-4)


def _train_in_actop(_, arrays):
    batch, parameters = arrays
    train, steps = example("train_transformer")["trainer"]([*map(np.copy, parameters)]), count(1)

    def step():
        return train(batch, next(steps))

    step(), step()
    return [step], float


def transformer_in_torch(parameters, batch):
    """The loss of the example's transformer."""
    import torch.nn.functional as F

    embedding, positions, *blocks, gain, head = parameters
    x, heads = (
        F.embedding(batch[:, :-1], embedding) + positions,
        example("train_transformer")["HEADS"],
    )
    norm = partial(F.rms_norm, normalized_shape=gain.shape, eps=1e-6)
    for first in range(0, len(blocks), 6):
        gain1, to_qkv, to_x, gain2, up, down = blocks[first : first + 6]
        qkv = F.linear(norm(x, weight=gain1), to_qkv).unflatten(-1, (3, heads, -1))
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + F.linear(mixed.transpose(1, 2).flatten(2), to_x)
        x = x + F.linear(F.gelu(F.linear(norm(x, weight=gain2), up)), down)
    logits = F.linear(norm(x, weight=gain), head)
    return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def _train_in_torch(_, arrays):
    import torch

    batch = torch.tensor(arrays[0]).long()
    parameters = [torch.tensor(each, requires_grad=True) for each in arrays[1]]
    optimizer = torch.optim.AdamW(parameters, 1e-3, (0.9, 0.99), weight_decay=0.1, fused=True)

    def step():
        optimizer.zero_grad()
        (loss := transformer_in_torch(parameters, batch)).backward()
        optimizer.step()
        return loss.detach()

    step(), step()
    return [step], float


def transformer_step(run):
    """A step of the example's transformer on 16 × 128 bytes, against PyTorch with fused AdamW."""
    _race(run, _train_in_actop, _train_in_torch, {Batch(run.size(16, 1)): 1.8})
