"""Random calls give one dtype, shape and value in every way that the manual allows.

For more of them: ACTOP_TEST_SEEDS=200 pytest tests/ways/test_random_calls.py
"""

import pytest

import actop
from tests.support import assert_same_bits
from tests.ways.calls import FAMILIES, random_call
from tests.ways.formulas import FORMULAS
from tests.ways.reference import checked
from tests.ways.ways import WAYS, Way, seeds

LAYERS = "linear", "matmul", "conv2d", "conv2d_fft"
ELEMENT_WISE = "one_input", "several_inputs", "several_outputs"


def applies(family, seed, way):
    if way.tool == "inductor":  # which takes seconds
        return (seed + list(FAMILIES).index(family)) % 10 == 5 and family != "lookup"
    if family == "lookup":
        return way.tool in ("eager", "again", "out", "compiled")
    if family in LAYERS:
        return True
    return way.tool != "devices" and (not way.autocast or way.tool in ("autograd", "compiled"))


CASES = [
    way.as_parameter(family, seed)
    for family in FAMILIES
    for seed in seeds(2 if family in ("linear", "matmul", "conv2d", "along") else 1)
    for way in WAYS
    if applies(family, seed, way)
]


def twin_of(family, call, way):
    """Another way that must give the same bits, if its dtype is the same."""
    if way.tool == "again":
        return way._replace(tool="eager")
    if way.tool == "vjp" and family not in LAYERS:
        return way._replace(tool="backward")
    is_plain = way.tool in ("eager", "autograd") or (
        way.tool == "out" and not (call.out_scale or call.out_dtype)
    )
    if family in ELEMENT_WISE and is_plain:
        twin = Way("cuda" if way.is_on_gpu else "numpy")
        return twin if twin != way else None
    return None


@pytest.mark.parametrize(("family", "seed", "way"), CASES)
def test_the_ways_agree(family, seed, way):
    call = random_call(family, seed)
    try:
        if way.tool == "exported" and call.is_layer and call.needs_values:
            with pytest.raises(TypeError, match="integers"):
                checked(call, way)
            return
        outcome = checked(call, way)
        if twin := twin_of(family, call, way):
            other = checked(call, twin)
            if other.results[0].dtype == outcome.results[0].dtype:
                for ours, theirs in zip(outcome.results, other.results, strict=True):
                    assert_same_bits(ours, theirs)
            for name, theirs in other.gradients.items():
                assert_same_bits(outcome.gradients[name], theirs)
    except Exception as error:
        error.add_note(
            f"{call}\nTo repeat it: ACTOP_TEST_SEEDS={seed}:{seed + 1} pytest "
            f"'tests/ways/test_random_calls.py::test_the_ways_agree[{family}-{seed}-{way}]'"
        )
        raise


def test_every_builtin_has_a_reference():
    """These calls draw floats. `cross_entropy`, which takes labels, has a file of its own."""
    assert {actop.get(name).__name__ for name in actop.names()} <= {*FORMULAS, "cross_entropy"}
