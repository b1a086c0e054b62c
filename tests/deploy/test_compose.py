import json
import os
import shutil
from pathlib import Path

import pytest

from app.api.access import AccessRules
from app.settings import ServerSettings
from tests.deploy.dockerfile import instructions, setting
from tests.deploy.programs import DEPLOY, ROOT, read_yaml, run

FILES = {"cpu": ["docker-compose.yml"], "cuda": ["docker-compose.yml", "docker-compose.gpu.yml"]}


def configure(folder, target="cpu", **env):
    """The services, as Compose reads them. A copy of the files keeps a developer's own .env out of it."""
    files = [f"--file={shutil.copy(ROOT / name, folder)}" for name in FILES[target]]
    output = run("docker-compose", *files, "config", "--format=json", env={"PATH": os.defpath} | env)
    return json.loads(output.replace(str(folder), str(ROOT)))["services"]


def source_of(service, path):
    """Where a path in the container is in the repository."""
    [volume] = [volume for volume in service["volumes"] if Path(path).is_relative_to(volume["target"])]
    return Path(volume["source"]) / Path(path).relative_to(volume["target"])


@pytest.mark.parametrize("target", FILES)
def test_each_variant_builds_its_image_and_publishes_on_loopback_only(tmp_path, target):
    services = configure(tmp_path, target)
    assert [port["host_ip"] for service in services.values() for port in service["ports"]] == ["127.0.0.1"] * 3
    server = services["server"]
    assert server["build"]["target"] == target
    assert [volume["target"] for volume in server["volumes"]] == [setting(target, "VOLUME")]
    assert int(server["stop_grace_period"].removesuffix("s")) > ServerSettings.grace_seconds
    devices = server.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices", [])
    assert [device["count"] for device in devices] == ([1] if target == "cuda" else [])


def test_settings_come_from_the_env_file_and_the_shell(tmp_path):
    (tmp_path / ".env").write_text("GPT2_MAX_BATCH=8\nGPT2_API_KEY=secret\nGPT2_PORT=9000\n")
    server = configure(tmp_path, GPT2_MODEL="gpt2-medium")["server"]
    wanted = {"GPT2_MAX_BATCH": "8", "GPT2_API_KEY": "secret", "GPT2_MODEL": "gpt2-medium", "GPT2_PORT": "8000"}
    assert wanted.items() <= server["environment"].items()
    assert [(port["published"], port["target"]) for port in server["ports"]] == [("9000", 8000)]


@pytest.mark.parametrize("own", ["", "gpt2.example"])
def test_the_server_answers_to_prometheus_loopback_and_the_names_that_it_is_given(tmp_path, own):
    (tmp_path / ".env").write_text(f"GPT2_ALLOWED_HOST={own}\n" if own else "")
    environment = configure(tmp_path)["server"]["environment"]
    host = environment["GPT2_HOST"]
    rules = AccessRules(ServerSettings(host=host, allowed_host=environment["GPT2_ALLOWED_HOST"].split()), host)
    names = ["server:8000", "127.0.0.1:8000", "localhost:9000", "gpt2.example", "other.example"]
    assert list(map(rules.allows_host, names)) == [True, True, True, bool(own), False]


def test_the_services_find_their_files_and_each_other(tmp_path):
    services = configure(tmp_path)
    addresses = {name: f"{name}:{service['ports'][0]['target']}" for name, service in services.items()}
    [job] = read_yaml(source_of(services["prometheus"], "/etc/prometheus/prometheus.yml"))["scrape_configs"]
    assert job["static_configs"] == [{"targets": [addresses["server"]]}]

    grafana = services["grafana"]
    [source] = read_yaml(source_of(grafana, "/etc/grafana/provisioning/datasources/prometheus.yml"))["datasources"]
    assert source["url"] == f"http://{addresses['prometheus']}"
    [provider] = read_yaml(source_of(grafana, "/etc/grafana/provisioning/dashboards/gpt2-server.yml"))["providers"]
    home = source_of(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home.parent == source_of(grafana, provider["options"]["path"]) == DEPLOY / "grafana/dashboards"
    assert {panel["datasource"]["uid"] for panel in json.loads(home.read_text())["panels"]} == {source["uid"]}


def test_the_build_context_is_what_the_dockerfile_copies():
    steps = [step for stage in ("wheel", *FILES) for step in instructions(stage)]
    copied = {name for kind, text in steps if kind == "COPY" and "--from" not in text for name in text.split()[:-1]}
    assert copied == {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
