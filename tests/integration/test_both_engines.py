"""The default engine's tests of answers and accuracy, on the torch engine."""

import subprocess
import sys

import pytest

import eagerly as eg
from array_api_cases import COMPARED, OPERATORS, compare_function, compare_operator
from support import ROOT, TASKS


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "tests",
    ["core/test_registry", "core/test_narrow_dtypes", "core/test_accuracy", "client/test_array_api", "client/test_nn"],
)
def test_they_pass_on_torchs_cpu_kernels(tests):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "on_torch", f"tests/{tests}.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]


@pytest.fixture(scope="module")
def context():
    with eg.LocalCluster(1, ["fake_gpus"], engine="gpus") as cluster, eg.connect(cluster) as context:
        yield context


@pytest.fixture(params=[0, 1], ids=["integers on the host", "integers on the GPU"])
def gpu(context, request):
    with eg.device(name := f"{TASKS[0]}/device:GPU:{request.param}"):
        yield name
    context.sync()


@pytest.mark.parametrize("name", COMPARED)
def test_function_on_a_gpu_agrees_with_the_reference(name, gpu):
    compare_function(name, gpu)


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_on_a_gpu_agrees_with_the_reference(name, gpu):
    compare_operator(name, gpu)
