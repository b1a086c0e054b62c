"""The manifests, given to a real API server. It has no nodes and no controllers, so nothing is run."""

import json
import secrets
import subprocess

import pytest

from app.settings import ServerSettings
from tests.client import wait_until
from tests.deploy.dockerfile import setting
from tests.deploy.programs import DEPLOY, daemon, free_addresses, run
from tests.tools import require


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    token = secrets.token_hex()
    store, peer, api = free_addresses(3)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "kubeconfig").touch()
    run("openssl", "genrsa", "-out", folder / "key", "2048")
    etcd = [
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls=http://{store}",
        f"--advertise-client-urls=http://{store}",
        f"--listen-peer-urls=http://{peer}",
    ]
    server = [
        f"--etcd-servers=http://{store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # the others refuse a loopback address
        f"--secure-port={api.partition(':')[2]}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens",
        f"--service-account-issuer=https://{api}",
        f"--service-account-key-file={folder}/key",
        f"--service-account-signing-key-file={folder}/key",
        "--disable-admission-plugins=ServiceAccount",  # it waits for a controller
    ]
    client = [
        require("kubectl"),
        f"--kubeconfig={folder}/kubeconfig",
        f"--cache-dir={folder}/cache",
        f"--server=https://{api}",
        f"--certificate-authority={folder}/apiserver.crt",
        f"--token={token}",
        "--namespace=gpt2-server",
        "--warnings-as-errors",
    ]
    with daemon(store, "etcd", *etcd), daemon(api, "kube-apiserver", *server) as process:
        ready = [*client, "get", "--raw=/readyz"]
        wait_until(lambda: subprocess.run(ready, capture_output=True, check=False).returncode == 0)
        yield lambda *arguments, **options: run(*client, *arguments, **options)
        process.kill()


@pytest.fixture(scope="module")
def stored(kubectl):
    """Each object by its kind, as the API server stored it."""
    applied = kubectl("apply", "--kustomize", DEPLOY / "kubernetes", "--validate=strict", "--output=json")
    return {item["kind"]: item for item in json.loads(applied)["items"]}


@pytest.fixture(scope="module")
def template(stored):
    return stored["Deployment"]["spec"]["template"]


def test_the_pod_is_admitted_under_the_restricted_policy(kubectl, template):
    def create(**changes):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one"}, "spec": template["spec"] | changes}
        return kubectl("create", "--dry-run=server", "--filename=-", "--output=json", input=json.dumps(pod))

    [container] = json.loads(create())["spec"]["containers"]
    assert container["resources"]["requests"]["nvidia.com/gpu"] == "1"
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        create(securityContext={})


def test_the_objects_refer_to_each_other(stored, template):
    labels = template["metadata"]["labels"]
    [container] = template["spec"]["containers"]
    assert stored["Service"]["spec"]["selector"] == labels
    assert stored["Service"]["spec"]["ports"][0]["targetPort"] == container["ports"][0]["name"]
    assert stored["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert template["spec"]["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"] == labels
    scaled = stored["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert scaled["name"] == stored[scaled["kind"]]["metadata"]["name"]
    assert container["envFrom"][0]["configMapRef"]["name"] == stored["ConfigMap"]["metadata"]["name"]


def test_the_pod_suits_the_image_and_the_server(stored, template, replica):
    pod = template["spec"]
    [container] = pod["containers"]
    [port] = container["ports"]
    assert str(port["containerPort"]) == template["metadata"]["annotations"]["prometheus.io/port"]
    assert str(port["containerPort"]) == setting("cuda", "EXPOSE")
    assert int(setting("cuda", "USER").partition(":")[0]) > 0  # runAsNonRoot needs a number
    assert setting("cuda", "VOLUME") in [mount["mountPath"] for mount in container["volumeMounts"]]
    for probe in (container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")):
        assert probe["port"] == port["name"]
        assert replica.http.get(probe["path"]).status_code == 200
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > pause + ServerSettings.grace_seconds
    assert pod["enableServiceLinks"] is False
    assert stored["ConfigMap"]["data"].keys() <= {f"GPT2_{name.upper()}" for name in vars(ServerSettings())}
