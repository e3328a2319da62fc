"""The chart's alerts and dashboard, judged by promtool on the metrics of a real run."""

import json
import shutil
import socket
import urllib.request

import grpc
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from support import control_plane
from support.hosts import swap_minors
from support.images import put
from support.nri import one, plugin
from support.pods import CHART
from support.programs import PROJECT, run, wait_for
from support.real_files import built

from gpuhook import sim

WANTED = [f"--set=monitoring.{part}=true" for part in ("alerts", "dashboard", "podMonitor")]


@pytest.fixture(scope="session")
def promtool():
    """Only unpacked, since the package would start a server. Debian 13 has split it."""
    if not shutil.which("apt-get"):
        pytest.skip("promtool is fetched with apt")
    script = "(apt-get download promtool || apt-get download prometheus) && dpkg-deb -x *.deb ."
    return built("promtool", [], lambda to: run("sh", "-c", script, cwd=to)) / "usr/bin/promtool"


@pytest.fixture(scope="session")
def parts():
    text = run(control_plane.helm(), "template", CHART, "--no-hooks", *WANTED).stdout
    return {part["kind"]: part for part in yaml.safe_load_all(text) if part}


def scrape(port):
    """With the labels that the PodMonitor adds."""
    text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    found = {}
    for sample in (s for family in text_string_to_metric_families(text) for s in family.samples):
        labels = sample.labels | {"node": "n1", "job": "gpuhook"}
        pairs = ",".join(f"{key}={json.dumps(value)}" for key, value in labels.items())
        found[f"{sample.name}{{{pairs}}}"] = int(sample.value)
    return found


@one
def test_each_alert_fires_for_its_fault_and_not_before(promtool, parts, engine, host, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with plugin(f"--metrics-port={port}"):
        engine.start("0")
        well = scrape(port)
        engine.start("0")
        with pytest.raises(grpc.RpcError):
            engine.start("9")
        swap_minors(host)
        wait_for(lambda: any(n for name, n in scrape(port).items() if "lost_grants" in name), 30)
        host.write("/etc/gpuhook/config.toml", "broken")
        ill = scrape(port)
    # Twenty minutes of the first, and then as many of the second.
    series = [
        {"series": name, "values": f"{well.get(name, '_')} " * 20 + f"{ill.get(name, '_')} " * 20}
        for name in well | ill
    ]
    rules = parts["PrometheusRule"]["spec"]
    labels = {"Refusals": {"reason": "unknown-id"}, "DoubleAllocation": {"gpu": sim.uuid(0)}}
    cases = []
    for rule in rules["groups"][0]["rules"]:
        own = {"node": "n1"} | labels.get(rule["alert"].removeprefix("Gpuhook"), {})
        notes = dict(rule["annotations"])
        for key, value in own.items():
            notes["summary"] = notes["summary"].replace(f"{{{{ $labels.{key} }}}}", value)
        fired = [{"exp_labels": own | rule["labels"], "exp_annotations": notes}]
        for time, alerts in {"19m": [], "28m": fired}.items():
            cases.append({"eval_time": time, "alertname": rule["alert"], "exp_alerts": alerts})
        page, anchor = notes["runbook_url"].split("#")
        assert f"## {anchor}\n" in (PROJECT / page).read_text().lower()
    panels = json.loads(parts["ConfigMap"]["data"]["gpuhook.json"])["panels"]
    answered = [{"labels": "{}", "value": 1}]
    queries = [
        {
            "expr": f"count({p['targets'][0]['expr']}) > bool 0",
            "eval_time": "28m",
            "exp_samples": answered,
        }
        for p in panels
    ]
    test = {"interval": "1m", "input_series": series, "alert_rule_test": cases}
    put(tmp_path, "rules.yaml", json.dumps(rules))
    tests = {"rule_files": ["rules.yaml"], "tests": [test | {"promql_expr_test": queries}]}
    said = run(
        promtool, "test", "rules", put(tmp_path, "test.yaml", json.dumps(tests)), cwd=tmp_path
    )
    assert "SUCCESS" in said.stdout and len(cases) == 8
