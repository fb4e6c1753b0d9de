"""Every kind of card that we ship runs, or says why it can't."""

import re
import subprocess

import pytest

import allocsim
from tests.support.torch_python import PYTHON, needs_torch

pytestmark = needs_torch

CARDS = {gpu.compute_capability: gpu for gpu in allocsim.known_gpus()}


@pytest.fixture(scope="module")
def built_for():
    program = "import torch; print(torch._C._cuda_getArchFlags())"
    flags = subprocess.check_output([PYTHON, "-c", program], text=True)
    return [int(number) / 10 for number in re.findall("sm_([0-9]+)", flags)]


@pytest.mark.parametrize("capability", sorted(CARDS))
def test_common_operators_on_each_compute_capability(run_script, built_for, capability):
    gpu = CARDS[capability]
    if capability < min(built_for):
        with pytest.raises(
            allocsim.InputError, match=f"^torch .* has no kernels for the {gpu.name}"
        ):
            run_script("operators.py", gpu=gpu)
        return
    done, printed = run_script("operators.py", gpu=gpu)
    card = gpu.figures["card"]
    expected = (*str(capability).split("."), card["l2_cache"].value, card["multiprocessors"].value)
    assert (done.fits, printed) == (True, [" ".join(map(str, expected))])
