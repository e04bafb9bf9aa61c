"""The Kubernetes example, against the API's schemas and against the gateway's own settings."""

import re

import httpx
import kubernetes_validate
import pytest
import yaml

from gateway.models.entries import model_entries
from gateway.settings import Settings
from tests.deploy.stack import ROOT

OBJECTS = {
    (each["kind"], each["metadata"]["name"]): each
    for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yml").read_bytes())
}


def pod_of(name):
    return OBJECTS["Deployment", name]["spec"]["template"]


@pytest.mark.parametrize("name", OBJECTS, ids="-".join)
def test_each_object_fits_its_schema(name):
    kubernetes_validate.validate(OBJECTS[name], "1.36", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**OBJECTS[name], "spce": {}}, "1.36", strict=True)


def test_the_gateway_is_pointed_at_the_headless_service_of_its_model(tmp_path):
    (path := tmp_path / "m").write_text(OBJECTS["ConfigMap", "burstgate"]["data"]["models.toml"])
    [entry] = model_entries(Settings(models=path))
    url = httpx.URL(entry.settings.engine[0].removeprefix("vllm=dns+"))
    service, pod = OBJECTS["Service", url.host]["spec"], pod_of(url.host)
    [vllm] = pod["spec"]["containers"]
    assert (service["clusterIP"], service["selector"]) == ("None", pod["metadata"]["labels"])
    assert (vllm["args"][0], vllm["ports"][0]["containerPort"]) == (entry.settings.model, url.port)
    assert vllm["image"] in (ROOT / "docker-compose.yml").read_text(encoding="utf-8")


def test_the_gateways_store_their_responses_in_the_redis():
    [gateway] = pod_of("burstgate")["spec"]["containers"]
    variables = {each["name"]: each.get("value") for each in gateway["env"]}
    url = httpx.URL(variables["BURSTGATE_STORE"])
    service = OBJECTS["Service", url.host]["spec"]
    assert service["selector"] == pod_of("redis")["metadata"]["labels"]
    assert url.port == service["ports"][0]["port"] and url.password[2:-1] in variables


@pytest.mark.parametrize("name", ["qwen", "redis"])
def test_only_the_gateways_may_reach_the_engines_and_the_store(name):
    policy = OBJECTS["NetworkPolicy", name]["spec"]
    assert policy["podSelector"]["matchLabels"] == pod_of(name)["metadata"]["labels"]
    [rule] = policy["ingress"]
    assert rule["from"] == [{"podSelector": {"matchLabels": {"app": "burstgate"}}}]
    assert pod_of("burstgate")["metadata"]["labels"] == {"app": "burstgate"}


@pytest.mark.parametrize("name", ["burstgate", "qwen"])
def test_a_pod_is_not_killed_while_it_drains(name):
    pod = pod_of(name)["spec"]
    [container] = pod["containers"]
    flags = dict(zip(container["args"], container["args"][1:], strict=False))
    sleep = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert sleep + int(flags.get("--drain-timeout", 0)) < pod["terminationGracePeriodSeconds"]


def test_vllm_loads_the_guard_that_the_guide_puts_in_a_config_map():
    pod = pod_of("qwen")["spec"]
    [vllm] = pod["containers"]
    guide = (ROOT / "docs/guides/deployment.md").read_text(encoding="utf-8")
    [(name, file)] = re.findall(r"kubectl create configmap (\S+) --from-file=(\S+)", guide)
    [volume] = [each["name"] for each in pod["volumes"] if each.get("configMap") == {"name": name}]
    [folder] = [each["mountPath"] for each in vllm["volumeMounts"] if each["name"] == volume]
    assert {"name": "PYTHONPATH", "value": folder} in vllm["env"]
    assert {"name": "VLLM_NO_USAGE_STATS", "value": "1"} in vllm["env"]
    assert f"--middleware={(ROOT / file).stem}.RequireKey" in vllm["args"]
    assert "class RequireKey" in (ROOT / file).read_text(encoding="utf-8")
