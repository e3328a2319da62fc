"""The Kubernetes API, to send events, and to prepare for an uninstall."""

import ssl
import time
from typing import cast

import httpx2
from lightkube import ApiError, Client, ConfigError, KubeConfig
from lightkube.config.client_adapter import verify_cluster
from lightkube.resources.apps_v1 import DaemonSet
from lightkube.resources.core_v1 import Event

from ..base.deadline import Timeout
from ..model.errors import printable

NEVER_TAKEN = (400, 403, 404, 422)  # as in a namespace that is being deleted
LEAVE_SECONDS = 130  # for each of two DaemonSets; Helm waits for 300


def send(events: list[dict[str, object]], *, kubeconfig: str, account: str) -> tuple[int, str]:
    """Returns how many need no further try, and the last fault."""
    done, fault = 0, ""
    try:
        with _client(kubeconfig, account) as client:
            for event in events:
                try:
                    client.apply(
                        cast(Event, Event.from_dict(event)), field_manager="gpuhook", force=True
                    )
                except ApiError as error:
                    if error.status.code not in NEVER_TAKEN:
                        raise
                    fault = str(error)
                done += 1
    except (httpx2.HTTPError, ConfigError, OSError, Timeout) as error:
        fault = f"{type(error).__name__}: {error}"
    return done, printable(fault[:500])


def turn_to_audit(name: str, account: str) -> str:
    """Each pod then undoes its node's registration. No pod could tell an uninstall by itself."""
    container = {"name": "gpuhook", "env": [{"name": "MODE", "value": "audit"}]}
    at_once = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": "100%"}}
    change = {"template": {"spec": {"containers": [container]}}, "updateStrategy": at_once}
    until, left = time.monotonic() + LEAVE_SECONDS, 1
    with _client("", account) as client:
        try:
            client.patch(DaemonSet, name, {"spec": change | {"minReadySeconds": 0}})
        except ApiError as error:
            if error.status.code != 404:
                raise
            return f"There is no DaemonSet {name}."
        while time.monotonic() < until:
            found = client.get(DaemonSet, name)
            assert found.metadata and found.status
            if found.status.observedGeneration == found.metadata.generation:
                done = min(found.status.updatedNumberScheduled or 0, found.status.numberReady)
                if (left := found.status.desiredNumberScheduled - done) <= 0:
                    return f"No node of {name} calls gpuhook any more."
            time.sleep(1)
    return f"{left} nodes did not answer, and go on calling gpuhook. See docs/fleet.md."


def _client(kubeconfig: str, account: str) -> Client:
    file = (
        KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_service_account(account)
    )
    if not (config := file.get()) or not config.user:
        raise ConfigError(f"{kubeconfig} has no current context with a user")
    tls = verify_cluster(config.cluster, config.user, config.abs_file)
    # Python 3.13's stricter default rejects the CA of many an older cluster.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return Client(config, transport=httpx2.HTTPTransport(verify=tls))
