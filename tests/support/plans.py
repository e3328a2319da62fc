"""For tests that look at a plan, and start no container."""

from gpuhook.diagnose import containers

from .container import ALLOW_ALL


def minors(plan):
    return sorted(minor for major, minor in plan.nodes.values() if major == 195 and minor < 248)


def privileged(*env, markers=()):
    config = containers.config([], list(env), list(markers))
    config["process"]["capabilities"] = {"bounding": ["CAP_SYS_ADMIN"]}
    config["linux"]["resources"]["devices"] = list(ALLOW_ALL)
    return config


def notes(plan):
    return [note.text for note in plan.notes]
