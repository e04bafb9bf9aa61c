"""The compose file's own commands, environment and health checks, as plain processes."""

import json
import os
import re
import signal

import httpx
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from gateway.errors import RETRYABLE_STATUS
from tests.deploy.stack import NO_GPU, PATH, ROOT, services, up
from tests.engine_adapter import models, servers
from tests.support import tiny
from tests.support.service import wait_until

KEYS = "BURSTGATE_API_KEY=outer\nBURSTGATE_ENGINE_API_KEY=inner\n"
ALERTS = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/burstgate.json").read_text())
QUERIES = [
    *(rule["expr"] for group in ALERTS["groups"] for rule in group["rules"]),
    *(target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())),
]


def answer(stack, lesson, key="outer"):
    with openai.OpenAI(base_url=f"{stack.servers['gateway'].url}/v1", api_key=key) as client:
        chunks = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": lesson.question}],
            temperature=0,
            reasoning_effort="medium",
            stream=True,
        )
        return "".join(choice.delta.content or "" for each in chunks for choice in each.choices)


@pytest.fixture(scope="module")
def stack():
    dotenv = f"BURSTGATE_MODEL={tiny.trained('qwen3')}\nBURSTGATE_KV_TOKENS=4096\n"
    with up(services(f"{dotenv}BURSTGATE_RECOVER=1\n{KEYS}", *NO_GPU)) as stack:
        wait_until(lambda: stack.passes_health_check("gateway"), 120)
        yield stack


def test_the_stack_streams_with_the_settings_of_its_env_file(stack):
    assert answer(stack, tiny.OTTER) == tiny.OTTER.answer
    assert answer(stack, tiny.RIDDLE) == tiny.RIDDLE.answer  # which takes a recovery


def test_each_key_opens_its_own_door_only(stack):
    with pytest.raises(openai.AuthenticationError):
        answer(stack, tiny.OTTER, key="inner")
    url = f"{stack.servers['engine'].url}/v1/models"
    assert httpx.get(url, headers={"authorization": "Bearer outer"}).status_code == 401


def test_every_metric_and_label_of_the_alerts_and_the_dashboard_exists(stack):
    answer(stack, tiny.OTTER)
    httpx.post(f"{stack.servers['gateway'].url}/v1/chat/completions")  # a refusal
    labels = {"up": set()}  # Prometheus's own, as are the labels job and instance
    for server in stack.servers.values():
        for family in text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text):
            labels |= {sample.name: set(sample.labels) for sample in family.samples}
            if family.type == "counter":  # it has no sample until a label has had a value
                labels.setdefault(f"{family.name}_total", None)
    for query in QUERIES:
        names = re.findall(r"\b(?:burstgate_\w+|up)\b", query)
        assert names and set(names) <= labels.keys(), query
        if all(labels[name] is not None for name in names):
            grouped = re.findall(r"\w+", " ".join(re.findall(r"(?:by|on) \((.*?)\)", query)))
            known = {"job", "instance"}.union(*(labels[name] for name in names))
            assert {*grouped, *re.findall(r'(\w+)=~?"', query)} <= known, query


def test_every_metric_is_on_the_dashboard(stack):
    charted = {*re.findall(r"burstgate_\w+", json.dumps(DASHBOARD["panels"]))}
    endings = {"counter": "_total", "histogram": "_bucket", "gauge": ""}
    exposed = {
        family.name + endings[family.type]
        for server in stack.servers.values()
        for family in text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
        if not family.name.endswith("_created")
    }
    assert exposed == charted


def test_every_code_that_an_alert_counts_exists():
    choices = re.findall(r'(?:verdict|code)=~?"(.*?)"', " ".join(QUERIES))
    assert choices and set("|".join(choices).split("|")) <= RETRYABLE_STATUS.keys()


def test_prometheus_and_grafana_are_pointed_at_services_of_the_stack():
    names = services("", "--profile", "*").keys()
    scraped = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
    gateway, engines = scraped["scrape_configs"]
    assert gateway["static_configs"][0]["targets"] == ["gateway:8000"]
    assert set(engines["dns_sd_configs"][0]["names"]) <= names
    sources = yaml.safe_load((ROOT / "deploy/grafana/datasources/prometheus.yml").read_text())
    [source] = sources["datasources"]
    assert httpx.URL(source["url"]).host in names
    charts = [panel for panel in DASHBOARD["panels"] if "targets" in panel]
    assert {panel["datasource"]["uid"] for panel in charts} == {source["uid"]}


def test_the_health_checks_pass_until_the_engine_dies(stack):
    """It comes last, since nothing here restarts the engine as Docker would."""
    assert all(map(stack.passes_health_check, stack.services))
    stack.servers["engine"].signal(signal.SIGKILL)
    wait_until(lambda: not any(map(stack.passes_health_check, stack.services)))


@pytest.mark.engines
def test_the_vllm_profile_streams_on_a_real_vllm():
    dotenv = (
        "COMPOSE_FILE=docker-compose.yml:deploy/external.yml\nCOMPOSE_PROFILES=vllm\n"
        f"BURSTGATE_ENGINE=vllm=http://vllm:8000\nBURSTGATE_MODEL={models.reasoner()}\n{KEYS}"
        f"VLLM_ARGUMENTS='{' '.join(servers.VLLM_ON_A_CPU)} --max-model-len 2048'\n"
    )
    path = f"{PATH}{os.pathsep}{servers.installed('vllm/bin')}"
    with up(services(dotenv), PATH=path, **servers.VLLM_ENVIRONMENT) as stack:
        wait_until(lambda: all(map(stack.passes_health_check, stack.services)), 120)
        assert answer(stack, tiny.OTTER) == tiny.OTTER.answer
        assert stack.servers["vllm"].metric("vllm:spec_decode_num_accepted_tokens_total") > 0
