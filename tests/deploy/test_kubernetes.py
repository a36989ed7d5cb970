"""deploy/kubernetes against a real API server. There is no kubelet, so the pods' commands run as plain processes."""

import contextlib
import json
import re
import secrets
import shutil

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import eagerly as eg
from deploy.tools import ROOT, attempt, daemon, need, need_loopback_only, run
from support import MM, T2, TASKS, M, eventually, free_port, serving

pytestmark = pytest.mark.timeout(300)
MANIFESTS = ROOT / "deploy" / "kubernetes"
WORKLOADS = {"coordinator": "deployment/eagerly-coordinator", "worker": "statefulset/eagerly-worker"}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """The command's start, once the manifests are applied. Any warning, such as the policy's, is an error."""
    sources = "conda-forge's etcd, kubernetes-server, kubernetes-client and kustomize"
    need("etcd", "kube-apiserver", "kubectl", "kustomize", source=sources)
    need("openssl", source="OpenSSL")
    need_loopback_only()
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "kubeconfig").touch()
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    etcd = f"etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peers}"
    api_server = f"""kube-apiserver --etcd-servers={store} --cert-dir={folder} --token-auth-file={folder}/tokens.csv
        --bind-address=127.0.0.1 --secure-port={port} --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --service-account-key-file={folder}/accounts.key --service-account-signing-key-file={folder}/accounts.key
        --service-account-issuer=test --service-cluster-ip-range=10.96.0.0/24"""
    command = f"""kubectl --server=https://127.0.0.1:{port} --certificate-authority={folder}/apiserver.crt
        --token={token} --kubeconfig={folder}/kubeconfig --cache-dir={folder}/cache --namespace=eagerly
        --warnings-as-errors""".split()
    with (
        daemon(folder / "etcd.log", *etcd.split(), f"--data-dir={folder}/etcd"),
        daemon(folder / "api-server.log", *api_server.split()),
    ):
        eventually(lambda: attempt(*command, "get", "--raw=/readyz").returncode == 0, timeout=120)
        run(*command, "apply", "--filename=-", input=run("kustomize", "build", MANIFESTS))
        run(*command, "create", "serviceaccount", "default")  # A controller would make it.
        yield command


def stored(kubectl, name):
    return json.loads(run(*kubectl, "get", name, "--output=json"))["spec"]


def pod_of(kubectl, component):
    template = stored(kubectl, WORKLOADS[component])["template"]
    return {"apiVersion": "v1", "kind": "Pod", **template, "metadata": template["metadata"] | {"name": component}}


def test_kubectl_applies_the_folder_as_kustomize_builds_it(kubectl):
    assert run(*kubectl, "diff", "--kustomize", MANIFESTS) == ""


@pytest.mark.parametrize("component", WORKLOADS)
def test_the_restricted_policy_admits_the_pod_and_would_refuse_a_laxer_one(kubectl, component):
    pod = pod_of(kubectl, component)
    create = (*kubectl, "create", "--dry-run=server", "--filename=-")
    run(*create, input=json.dumps(pod))
    del pod["spec"]["securityContext"]["seccompProfile"]
    assert 'violates PodSecurity "restricted' in attempt(*create, input=json.dumps(pod)).stdout


@pytest.mark.parametrize("component", WORKLOADS)
def test_each_service_selects_its_own_pods(kubectl, component):
    service = stored(kubectl, f"service/eagerly-{component}")
    assert service["selector"] == pod_of(kubectl, component)["metadata"]["labels"]
    assert (service["clusterIP"] == "None") == (component == "worker")


def test_a_bad_value_is_refused_with_the_name_of_its_field(kubectl, tmp_path):
    shutil.copytree(MANIFESTS, tmp_path, dirs_exist_ok=True)
    worker = tmp_path / "worker.yaml"
    worker.write_text(worker.read_text().replace("memory: 3Gi", "memory: 5Gi"))
    done = attempt(*kubectl, "apply", "--dry-run=server", "--kustomize", tmp_path)
    [line] = [line for line in done.stdout.splitlines() if "dry run" not in line]
    assert done.returncode and re.search("resources.requests.*less than or equal to memory limit", line)


def as_a_kubelet_would(container, fields, token):
    """The container's variables."""

    def value(source):
        if "secretKeyRef" in source:
            return token
        if "fieldRef" in source:
            return fields[source["fieldRef"]["fieldPath"]]
        kind, resource = source["resourceFieldRef"]["resource"].split(".")
        quantity = container["resources"][kind][resource]
        return str(int(quantity.removesuffix("Gi")) << 30) if resource == "memory" else quantity

    return {each["name"]: each.get("value") or value(each["valueFrom"]) for each in container["env"]}


def test_the_pods_commands_answer_their_probes_and_keep_within_their_memory(kubectl, tmp_path):
    token, hosts = secrets.token_hex(16), {"coordinator": "127.0.0.2", "worker": "127.0.0.3"}
    with contextlib.ExitStack() as stack:
        for component, host in hosts.items():
            [container] = pod_of(kubectl, component)["spec"]["containers"]
            fields = {"status.podIP": host, "metadata.labels['apps.kubernetes.io/pod-index']": "2"}
            variables = as_a_kubelet_would(container, fields, token) | {"EAGERLY_LISTEN": f"{host}:7470"}
            if component == "coordinator":
                variables["EAGERLY_STATE_DIR"] = f"{tmp_path}{variables['EAGERLY_STATE_DIR']}"
            arguments = [each.replace("eagerly-coordinator", hosts["coordinator"]) for each in container["args"]]
            stack.enter_context(serving(*arguments, env=variables))
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                address = f"{host}:{container[probe]['grpc']['port']}"
                with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                    assert HealthStub(channel).Check(HealthCheckRequest(), 10).status == HealthCheckResponse.SERVING
        ctx = stack.enter_context(eg.connect(f"{hosts['coordinator']}:7470", token=token))
        assert ctx.wait_for_workers(1) == [TASKS[2]] and list(tmp_path.rglob("keys.sqlite"))
        with pytest.raises(eg.errors.ResourceExhaustedError, match=f"{3 << 30:,}"):
            eg.sum(eg.arange(3 << 27, dtype=eg.int64, device=T2)).item()
        m = eg.asarray(M, device=T2)
        np.testing.assert_array_equal(m @ m, MM)
