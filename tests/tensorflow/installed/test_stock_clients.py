"""TensorFlow's own client, on our workers and on a mix of ours and its own."""

import contextlib

import numpy as np
import pytest

import namespaces
from installed import stock
from support import free_port, serving

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def programs():
    with stock.programs() as programs:
        yield programs


@pytest.fixture(scope="module")
def ours():
    with serving("worker", "--tensorflow") as first, serving("worker", "--tensorflow") as second:
        yield [first.address, second.address]


@pytest.fixture(scope="module")
def theirs(programs):
    address = f"127.0.0.1:{free_port()}"
    programs.start("server", [address])
    return address


@pytest.mark.parametrize(
    "name",
    [
        "ops_and_copies",
        "one_host",
        "variables",
        "functions_over_tasks",
        "a_function_for_any_shape",
        "control_flow",
        "errors",
        "cluster_updates",
        "parameter_server",
        "datasets",
        "gradients_of_loops",
    ],
)
def test_a_program_on_our_workers(programs, ours, name):
    programs.run(name, *ours)


@pytest.mark.parametrize("name", ["ops_and_copies", "functions_over_tasks", "control_flow"])
@pytest.mark.parametrize("order", [1, -1], ids=["stock-first", "ours-first"])
def test_a_program_on_a_mixed_cluster(programs, ours, theirs, name, order):
    programs.run(name, *[theirs, ours[0]][::order])


def test_a_recurrent_model_learns_from_the_clients_dataset_and_saves_its_weights(programs, ours, tmp_path):
    programs.run("recurrent_model", str(tmp_path), *ours)


@pytest.mark.parametrize("method", ["fit", "evaluate"])
@pytest.mark.parametrize("layer", ["resizing", "dtype", "band"])
def test_a_model_with_an_unsupported_layer_gives_an_error_and_no_loss(programs, ours, layer, method):
    programs.run("unsupported_layer", layer, method, ours[0])


@pytest.mark.parametrize("method", ["fit", "evaluate"])
@pytest.mark.parametrize("scope", ["/job:worker/task:0", "/job:worker/task:1", None])
def test_a_step_that_fails_gives_an_error_and_no_loss(programs, ours, method, scope):
    programs.run("failed_step", "label", method, scope, *ours)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_worker_that_dies_in_a_step_gives_an_error_and_no_loss(programs, victim):
    with serving("worker", "--tensorflow") as first, serving("worker", "--tensorflow") as second:
        pid = [first, second][victim].pid
        programs.run("failed_step", pid, "fit", f"/job:worker/task:{victim}", first.address, second.address)


def test_a_checkpoint_is_written_by_the_client_and_never_by_a_worker(programs, ours, tmp_path):
    programs.run("checkpoint", str(tmp_path), *ours)


def test_all_reduce_on_our_workers(programs, ours):
    programs.run("all_reduce", *ours)


@pytest.mark.parametrize("index", [0, 1], ids=["stock-leads", "ours-leads"])
def test_all_reduce_with_a_stock_member(programs, ours, index):
    workers = [*ours[:index], f"127.0.0.1:{free_port()}", *ours[index:]]
    programs.start("server", workers, index)
    programs.run("all_reduce", *workers)


@pytest.mark.parametrize("model", ["mlp", "convolutional", "volumes", "attention", "rmsprop", "adagrad", "adadelta"])
def test_keras_has_the_losses_that_it_has_on_a_stock_worker(programs, ours, theirs, model):
    found, expected = (programs.run("keras_losses", model, worker) for worker in (ours[0], theirs))
    assert len(set(expected)) >= 6
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_grouped_convolution_and_resizing_have_the_losses_that_they_have_in_the_client(programs, ours):
    # TensorFlow's servers cannot train it eagerly.
    found, expected = programs.run("keras_losses", "grouped", ours[0]), programs.run("keras_losses", "grouped")
    assert len(set(expected)) >= 6
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_keras_has_the_metrics_that_it_has_on_a_stock_worker(programs, ours, theirs):
    found, expected = (programs.run("keras_metrics", worker) for worker in (ours[0], theirs))
    assert all(0 < each < 1 for each in expected)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_client_and_two_workers_on_three_hosts():
    with namespaces.hosts(3) as (client, *hosts), contextlib.ExitStack() as stack:
        programs = stack.enter_context(stock.programs(client.prefix))
        workers = [f"{host.address}:2222" for host in hosts]
        for host, address in zip(hosts, workers, strict=True):
            stack.enter_context(
                serving("worker", "--tensorflow", "--insecure", "--listen", address, prefix=host.prefix)
            )
        programs.run("ops_and_copies", *workers)
        programs.run("functions_over_tasks", *workers)
