"""Quantization-aware training on scikit-learn's digits, with 4-bit weights and activations.

It ends on real 4-bit weights, and in ONNX Runtime, which needs onnxscript and onnxruntime.
"""

import copy

import onnxruntime
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import actop.nn

BITS = 4


def train(model, images, labels, rate, epochs):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()


def quantized(model, batches):
    """A copy that quantizes each linear layer's input, and its weights channel by channel."""
    layers = []
    for layer in copy.deepcopy(model):
        if isinstance(layer, nn.Linear):
            layers.append(actop.nn.AsymmetricQuantizer(BITS))
            for_weights = actop.nn.SymmetricQuantizer(BITS, (layer.out_features, 1))
            register_parametrization(layer, "weight", for_weights)
        layers.append(layer)
    small = nn.Sequential(*layers)
    actop.nn.calibrate(small, batches, percentile=99.9)
    return small


def packed(small):
    """The same network, with each weight stored as the 4-bit codes that training has settled on."""
    return nn.Sequential(
        *(
            actop.nn.QuantizedLinear.from_quantizer(layer, layer.parametrizations.weight[0])
            if isinstance(layer, nn.Linear)
            else layer
            for layer in small
        )
    )


def in_onnx_runtime(model, sample):
    any_batch = [{0: torch.export.Dim("batch")}]
    exported = torch.onnx.export(model.eval(), (sample,), dynamic_shapes=any_batch, verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    return lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])


def main():
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    seen, unseen, seen_labels, unseen_labels = train_test_split(
        images.float() / 16, labels, random_state=0
    )

    def report(title, model):
        print(f"{title}: {(model(unseen).argmax(1) == unseen_labels).float().mean():.1%}")

    model = nn.Sequential(nn.Linear(64, 32), actop.nn.Activation("relu"), nn.Linear(32, 10))
    train(model, seen, seen_labels, rate=1e-2, epochs=30)
    report("float32", model)
    small = quantized(model, seen.split(256))
    report(f"{BITS} bits, calibrated", small)
    train(small, seen, seen_labels, rate=1e-3, epochs=15)
    report(f"{BITS} bits, trained", small)
    report(f"{BITS} bits, packed", packed(small))
    report(f"{BITS} bits, in ONNX Runtime", in_onnx_runtime(small, seen))


if __name__ == "__main__":
    main()
