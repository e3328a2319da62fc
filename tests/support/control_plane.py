"""Kubernetes' control plane and Helm, from conda-forge, on a network that nothing else sees."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from .programs import run, wait_for
from .real_files import built

OURS, SERVICE, PODS = "192.0.2.1", "198.51.100.1", "203.0.113.0/24"
USERS = {"admin": "system:masters", "system:node:node": "system:nodes"}
CONTROLLERS = """daemonset deployment replicaset job serviceaccount root-ca-cert-publisher namespace
garbagecollector"""


def programs(name, *packages):
    if not shutil.which("micromamba"):
        pytest.skip(f"{name} comes from conda-forge, and micromamba is not installed")
    create = ["micromamba", "create", "-qy", "-c", "conda-forge", *packages, "-p"]
    return built(name, [], lambda folder: run(*create, folder / "env", timeout=900)) / "env/bin"


def helm():
    return programs("helm", "kubernetes-helm") / "helm"


def kubernetes():
    parts = (f"kubernetes-{part}=1.34" for part in ("server", "node", "client"))
    return programs("kubernetes", "etcd", *parts)


def enter_private_network():
    """For the rest of this process's life, so all that must be fetched comes first."""
    os.unshare(os.CLONE_NEWNET)
    for line in (
        "link set lo up",
        f"address add {SERVICE}/32 dev lo",  # the API's own service, with no kube-proxy
        f"address add {OURS}/24 dev lo",
    ):
        run("ip", *line.split())


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.admin = folder / "admin.json"

    def kubeconfig(self, user):
        """Its token is its name."""
        server = {"server": f"https://{OURS}", "insecure-skip-tls-verify": True}
        parts = {"cluster": server, "user": {"token": user}}
        parts["context"] = {"cluster": "x", "user": "x"}
        named = {f"{kind}s": [{"name": "x", kind: part}] for kind, part in parts.items()}
        return json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "x"} | named)

    def kubectl(self, *words, **options):
        ours = [f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/cache"]
        return run(kubernetes() / "kubectl", *ours, *words, **{"timeout": 400} | options)

    def helm(self, *words, **options):
        env = {"KUBECONFIG": self.admin, "HOME": self.folder}
        return run(helm(), *words, env=env, timeout=600, **options)

    def get(self, *words):
        return json.loads(self.kubectl("get", "-o", "json", *words).stdout)

    def apply(self, *objects):
        items = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("apply", "-f", "-", input=json.dumps(items))


@contextmanager
def started(folder):
    cluster, key, ca = Cluster(folder), folder / "accounts.key", folder / "apiserver.crt"
    run("openssl", "genrsa", "-out", key, "2048")
    cluster.admin.write_text(cluster.kubeconfig("admin"))
    (folder / "tokens").write_text("".join(f"{u},{u},{u},{g}\n" for u, g in USERS.items()))
    client = f"--kubeconfig={cluster.admin} --leader-elect=false --secure-port=0"
    commands = {
        "etcd": f"--data-dir={folder}/etcd --unsafe-no-fsync",
        "kube-apiserver": f"""--etcd-servers=http://127.0.0.1:2379 --cert-dir={folder}
            --advertise-address={OURS} --secure-port=443 --service-cluster-ip-range={SERVICE}/24
            --token-auth-file={folder}/tokens --authorization-mode=Node,RBAC --allow-privileged
            --service-account-key-file={key} --service-account-signing-key-file={key}
            --service-account-issuer=https://{OURS} --kubelet-preferred-address-types=InternalIP
            --disable-admission-plugins=TaintNodesByCondition""",
        "kube-scheduler": client,
        "kube-controller-manager": f"""{client} --root-ca-file={ca}
            --controllers={",".join(CONTROLLERS.split())}""",
    }
    with ExitStack() as stack:
        for name, words in commands.items():
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = subprocess.Popen(
                [kubernetes() / name, *words.split()], stdout=log, stderr=log
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            if name == "kube-apiserver":
                wait_for(
                    lambda: not cluster.kubectl("get", "--raw=/readyz", check=False).returncode
                )
        yield cluster
