"""The examples that run whole models, against the same models in PyTorch."""

import re
from importlib.resources import files

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from perf.programs import EXAMPLES, example
from perf.whole_models import transformer_in_torch
from tests.support import script

transformers = pytest.importorskip("transformers")


def without_torch(name, *arguments):
    return script(f"""
        import runpy, sys
        sys.modules["torch"], sys.argv[1:] = None, {list(map(str, arguments))}
        runpy.run_path({str(EXAMPLES / f"{name}.py")!r}, run_name="__main__")
    """).stdout


def refusal(name, *arguments):
    result = CliRunner().invoke(example(name)["main"], list(map(str, arguments)))
    assert isinstance(result.exception, SystemExit)
    return result.output


def checkpoint_of(own):
    try:
        return own["load_file"](own["hf_hub_download"](own["NAME"], "model.safetensors"))
    except OSError:
        pytest.skip("huggingface.co cannot be reached")


def test_sentence_encoder():
    checkpoint_of(own := example("sentence_encoder"))
    model = transformers.AutoModel.from_pretrained(own["NAME"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(own["NAME"])
    lines = re.findall(r"(\S+) between '(.*)' and '(.*)'", without_torch("sentence_encoder"))
    assert len(lines) == 2
    for printed, *pair in lines:
        a, b = (
            model(**tokenizer(each, return_tensors="pt"))[0][0].mean(0).detach() for each in pair
        )
        assert float(printed) == pytest.approx(float(a @ b / a.norm() / b.norm()), abs=1e-3)


def test_generate_text():
    checkpoint, prompt = checkpoint_of(own := example("generate_text")), "Café owners in Paris say"
    model = transformers.AutoModelForCausalLM.from_pretrained(own["NAME"]).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(own["NAME"])
    given = tokenizer(prompt, return_tensors="pt")
    (tokens,), start = model.generate(**given, max_new_tokens=12), given.input_ids.shape[1]
    printed = without_torch("generate_text", prompt, "--count", 12, "--top", 1)
    assert printed == tokenizer.decode(tokens) + "\n"
    assert "exceed the model's 1024" in refusal("generate_text", "--count", 1020)

    expected = model(tokens[None, :-1]).logits[0, start - 1 :].double().log_softmax(-1)
    for bits, most in {32: 1e-8, 16: 1e-4, 8: 0.01, 4: 0.2}.items():
        found = []

        def choose(logits, found=found):
            found.append(torch.from_numpy(logits).double().log_softmax(-1))
            return tokens[start + len(found) - 1]

        list(own["generate"](own["prepare"](checkpoint, bits), tokens[:start].tolist(), 12, choose))
        divergence = (expected.exp() * (expected - torch.stack(found))).sum(-1).mean()
        assert divergence < most, bits


def stock_resnet(checkpoint):
    """Hugging Face's ResNet-18, which has timm's arrays under other names."""
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    model = transformers.ResNetForImageClassification(config).eval().requires_grad_(False)
    renames = {
        r"resnet.encoder.stages.(\d).layers": lambda found: f"layer{int(found[1]) + 1}",
        r"resnet.embedder.embedder": "layer.0",
        r"layer\.(\d).convolution": lambda found: f"conv{int(found[1]) + 1}",
        r"layer\.(\d).normalization": lambda found: f"bn{int(found[1]) + 1}",
        r"shortcut.convolution": "downsample.0",
        r"shortcut.normalization": "downsample.1",
        r"classifier.1": "fc",
    }
    for name, array in model.state_dict().items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        array.copy_(torch.from_numpy(checkpoint[name]))
    return model


def test_classify_image():
    checkpoint = checkpoint_of(own := example("classify_image"))
    portrait = files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg"
    image = own["load_image"](portrait)[None]
    expected = stock_resnet(checkpoint)(torch.from_numpy(image).permute(0, 3, 1, 2)).logits
    np.testing.assert_allclose(
        own["logits"](own["prepare"](checkpoint), image), expected, atol=1e-4
    )
    printed = without_torch("classify_image", portrait)
    assert float(re.search(r": (\S+)% bow tie", printed)[1]) == pytest.approx(
        100 * float(expected.softmax(-1).max()), abs=0.06
    )
    assert "cannot identify image file" in refusal("classify_image", __file__)


def test_train_transformer(rng, tmp_path):
    own = example("train_transformer")
    parameters, batch = own["initial"](rng), rng.integers(256, size=(16, 129), dtype="u1")
    stock = [torch.tensor(each, requires_grad=True) for each in parameters]
    optimizer = torch.optim.AdamW(stock, 1e-3, (0.9, 0.99), weight_decay=0.1)
    train = own["trainer"](parameters)
    for step in (1, 2, 3):
        optimizer.zero_grad()
        (loss := transformer_in_torch(stock, torch.tensor(batch).long())).backward()
        if step == 1:
            _, gradients = own["loss_and_gradients"](parameters, batch[:, :-1], batch[:, 1:])
            for found, each in zip(gradients, stock, strict=True):
                np.testing.assert_allclose(found, each.grad, atol=1e-5 * each.grad.abs().max())
        optimizer.step()
        assert train(batch, step) == pytest.approx(loss.item(), rel=1e-5)
    for found, each in zip(parameters, stock, strict=True):
        assert np.abs(found - each.detach().numpy()).mean() < 2e-7

    first, last = map(
        float, re.findall(r"(\S+) bits", without_torch("train_transformer", "--steps", 20))
    )
    assert first > 7.9
    assert last < 5.5
    (short := tmp_path / "short.txt").write_text("too short")
    assert "longer than 128 bytes" in refusal("train_transformer", short)
