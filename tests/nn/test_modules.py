import copy
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import actop
import actop.nn

MODULES = [
    *(kind() for kind in (nn.ReLU, nn.Sigmoid, nn.Tanh, nn.ReLU6, nn.Hardsigmoid, nn.Hardswish)),
    *(
        kind()
        for kind in (nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.LogSigmoid, nn.Softsign, nn.PReLU)
    ),
    *(nn.Tanhshrink(), nn.Softplus(2), nn.LeakyReLU(0.2), nn.PReLU(4), nn.Hardtanh(-2, 0.5)),
    *(nn.Hardshrink(1), nn.Softshrink(1), nn.Threshold(0.3, 7), nn.ELU(0.5), nn.CELU(2)),
    *(nn.GELU("tanh"), nn.GLU(1), nn.ReLU(True), nn.SiLU(True), nn.ELU(inplace=True)),
    nn.LeakyReLU(-0.5),
]


def outputs_and_gradients(model, x):
    x = x.clone().requires_grad_()
    y = model(x * 1)
    return y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_patch_matches_torch(module, device):
    original = nn.Sequential(copy.deepcopy(module)).to(device).eval()
    patched, x = copy.deepcopy(original), torch.randn(3, 4, 5, device=device) * 3
    assert actop.nn.patch(patched) == ["0"]
    assert not patched[0].training
    patched.load_state_dict(original.state_dict())
    for model in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert isinstance(model[0], actop.nn.Activation)
        assert_close(outputs_and_gradients(model, x), outputs_and_gradients(original, x))


def test_patch_matches_hugging_face():
    activations = pytest.importorskip("transformers.activations")
    names = ["gelu", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python", "gelu_pytorch_tanh"]
    for name in [*names, "quick_gelu", "silu", "mish", "relu2"]:
        original, x = nn.Sequential(activations.ACT2FN[name]), torch.randn(50) * 3
        patched = copy.deepcopy(original)
        assert actop.nn.patch(patched) == ["0"]
        assert_close(
            outputs_and_gradients(pickle.loads(pickle.dumps(patched)), x),
            outputs_and_gradients(original, x),
        )
    assert actop.nn.patch(nn.Sequential(activations.ACT2FN["gelu_10"])) == []


def test_patch_leaves_alone_what_it_cannot_match():
    class Doubled(nn.ReLU):
        def forward(self, x):
            return 2 * super().forward(x)

    rewired = nn.ReLU()
    rewired.forward = torch.tanh
    model = nn.Sequential(Doubled(), rewired, nn.Softplus(threshold=2), nn.Softplus(-1), nn.RReLU())
    assert actop.nn.patch(model) == []


def test_patch_keeps_sharing_parameters_and_hooks():
    shared, calls = nn.PReLU(), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(shared, nn.Sequential(shared))
    assert actop.nn.patch(model) == ["0", "1.0"]
    assert model[0] is model[1][0]
    assert model[0].weight is shared.weight
    model(torch.ones(2))
    assert len(calls) == 2
    assert actop.nn.patch(model) == []


@pytest.mark.parametrize("kind", [nn.ReLU, nn.Mish])
def test_in_place_stays_in_place(kind, device):
    model = nn.Sequential(kind(inplace=True))
    actop.nn.patch(model)
    leaf = torch.randn(4, 6, device=device, dtype=torch.float64, requires_grad=True)
    for x in (leaf.detach().clone(), leaf * 1, (leaf * 1)[:, :3]):
        expected = kind()(x.detach())
        assert model(x) is x
        assert_close(x, expected)
    assert torch.autograd.gradgradcheck(lambda x: model(x * 1), [leaf])
    before = leaf.detach().clone()
    with pytest.raises(RuntimeError, match="leaf"):
        model(leaf)
    assert torch.equal(leaf, before)


@pytest.mark.parametrize("module", [nn.PReLU(), nn.Softplus(), nn.GELU()], ids=str)
def test_patch_keeps_the_dtype_under_autocast(module, device):
    original = nn.Sequential(nn.Linear(4, 4), copy.deepcopy(module)).to(device)
    patched, x = copy.deepcopy(original), torch.randn(3, 4, device=device)
    actop.nn.patch(patched)
    with torch.autocast(device, torch.bfloat16):
        assert_close(patched(x), original(x))


HUGGING_FACE = ["gelu", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python", "quick_gelu"]
HUGGING_FACE += ["gelu_pytorch_tanh", "gelu_python_tanh", "silu", "mish", "relu2"]


def _every_patched_pair(library):
    if library == "torch":
        modules = copy.deepcopy(MODULES)
    else:
        known = pytest.importorskip("transformers.activations").ACT2FN
        modules = [known[name] for name in HUGGING_FACE if name in known]
    for module in modules:
        patched = copy.deepcopy(original := nn.Sequential(module))
        assert actop.nn.patch(patched) == ["0"]
        yield original, patched


@pytest.mark.parametrize("library", ["torch", "transformers"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_replacement_keeps_the_dtype_under_autocast(library, dtype, device):
    x = torch.randn(3, 4, 5, device=device).to(dtype)
    for models in _every_patched_pair(library):
        with torch.autocast(device, torch.bfloat16 if dtype is torch.float32 else dtype):
            theirs, ours = (model.to(device)(x.clone()) for model in models)
        assert_close(ours, theirs, rtol=0.02, atol=0.02, msg=lambda m, at=models: f"{at}: {m}")


@pytest.mark.parametrize("library", ["torch", "transformers"])
def test_every_replacement_follows_a_gpus_autocast_without_a_gpu(library):
    pairs = [
        (original, patched)
        for original, patched in _every_patched_pair(library)
        if not (original.state_dict() or getattr(original[0], "inplace", False))  # these need one
    ]
    torch.set_autocast_enabled("cuda", True)  # which `torch.autocast` declines to do
    try:
        with FakeTensorMode(), torch.no_grad():
            x = torch.empty(3, 4, 5, device="cuda", dtype=torch.float16)
            dtypes = [[model(x).dtype for model in pair] for pair in pairs]
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert [ours for _, ours in dtypes] == [theirs for theirs, _ in dtypes]
    assert {ours for _, ours in dtypes} == {torch.float16, torch.float32}


def test_a_replacement_takes_its_input_by_name():
    x = torch.randn(3, 4, 5)
    for original, patched in _every_patched_pair("torch"):
        assert_close(patched[0](input=x.clone()), original[0](input=x.clone()))


def test_a_replaced_act_is_left_alone():
    module = pytest.importorskip("transformers.activations").ACT2FN["gelu"]
    module.act = torch.relu
    assert actop.nn.patch(nn.Sequential(module)) == []


@pytest.mark.parametrize("name", ["training", "train", "forward", "type", "options", "operator"])
@pytest.mark.parametrize("make", [float, torch.tensor, lambda v: nn.Parameter(torch.tensor(v))])
def test_an_input_with_a_name_that_a_module_uses(name, make):
    operator, x = actop.activation(eval(f"lambda x, {name}: x * {name}")), torch.ones(2)
    module = actop.nn.Activation(operator, **{name: make(3.0)}).eval()
    assert (module.training, module(x).tolist()) == (False, [3, 3])
    assert list(module.state_dict()) == ([] if make is float else [f"{name}_"])
    setattr(module, f"{name}_", make(4.0))
    assert copy.deepcopy(module).train()(x).tolist() == [4, 4]


def test_a_parameter_with_a_name_that_a_module_uses():
    operator = actop.activation(lambda x, type=1.0, *, training=2.0: x * training + type)
    module, x = actop.nn.Activation(operator, type=1.0).eval(), torch.ones(1)
    assert (module.training, module.training_, module(x).item()) == (False, 2, 3)
    module.training_, module.type = 5.0, 2.0
    assert module.type(torch.float64)(x).item() == 7


def test_an_older_pickle_with_such_names():
    operator = actop.activation(lambda x, training, type: x * training + type)
    state = vars(nn.Module()) | {"training": 3.0, "type": 2.0, "operator": operator}
    module = actop.nn.Activation.__new__(actop.nn.Activation)
    module.__setstate__(state | {"held": ("training", "type"), "free": ("x",), "options": {}})
    assert module.eval().type(torch.float32)(torch.ones(1)).item() == 5


def test_activation_holds_further_inputs(device):
    module = actop.nn.Activation(actop.snake, alpha=nn.Parameter(torch.ones(3, 1))).to(device)
    x = torch.randn(2, 3, 5, device=device)
    assert_close(module(x), x + x.sin() ** 2)
    assert [name for name, _ in module.named_parameters()] == ["alpha"]
    fixed = actop.nn.Activation("prelu", weight=torch.ones(1))
    assert (list(fixed.state_dict()), list(fixed.parameters())) == (["weight"], [])
    assert_close(actop.nn.Activation("swiglu")(x, x), nn.functional.silu(x) * x)
    assert (
        repr(actop.nn.Activation("gelu", approximate="tanh"))
        == "Activation(gelu, approximate='tanh')"
    )


def test_a_parameter_is_an_attribute():
    module, x = actop.nn.Activation("softplus", beta=1.0), torch.randn(9)
    compiled, twin = torch.compile(module, fullgraph=True, backend="eager"), copy.copy(module)
    compiled(x)
    module.beta = 10.0
    for each in (module, compiled, pickle.loads(pickle.dumps(module))):
        assert each.beta == 10
        assert_close(each(x), nn.functional.softplus(x, 10))
    assert (repr(module), twin.beta) == ("Activation(softplus, beta=10.0)", 1)
    for wrong, error in ((-1.0, ValueError), (nn.Parameter(x), TypeError)):
        with pytest.raises(error, match="beta"):
            module.beta = wrong
    del module.beta
    assert (module.beta, module.options) == (1, {})
    module.operator = actop.swiglu
    assert_close(module(x, x), nn.functional.silu(x) * x)
    assert not hasattr(module, "beta")


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        (nn.LeakyReLU(), {"negative_slope": 0.5}),
        (nn.ELU(inplace=True), {"alpha": 2.0}),
        (nn.GELU(), {"approximate": "tanh"}),
        (nn.Hardtanh(), {"min_val": 2.0, "max_val": 3.0}),
        (nn.Threshold(0, 1), {"threshold": 1.0, "value": 5.0}),
        (nn.Softplus(), {"beta": 2.0, "threshold": 1.0}),
        (nn.GLU(), {"dim": 0}),
        (nn.ReLU(), {"inplace": True}),
        (nn.ReLU(True), {"inplace": False}),
    ],
    ids=str,
)
def test_a_setting_changed_after_patching(module, settings):
    original, patched = (nn.Sequential(copy.deepcopy(module)) for _ in range(2))
    actop.nn.patch(patched)
    for name, value in settings.items():
        for model in (original, patched):
            setattr(model[0], name, value)
        assert getattr(patched[0], name) == value
    x = torch.randn(4, 6) * 3
    assert_close(outputs_and_gradients(patched, x), outputs_and_gradients(original, x))
    assert (patched(x) is x) == (original(x) is x)


def test_activation_checks_at_once():
    with pytest.raises(ValueError, match="approximate"):
        actop.nn.Activation("gelu", approximate="fast")
    with pytest.raises(TypeError, match="no parameter 'beta'"):
        actop.nn.Activation("elu", beta=1)
    with pytest.raises(TypeError, match="operator or its name"):
        actop.nn.Activation(torch.relu)
