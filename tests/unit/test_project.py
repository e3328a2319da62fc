"""The files around the source: workflows, and the links of the manual."""

import re

from support import control_plane
from support.programs import PROJECT, run


def test_the_workflows_pass_their_linter():
    tools = control_plane.programs("actionlint", "actionlint", "shellcheck")
    files = sorted(PROJECT.glob(".github/workflows/*.yml"))
    assert files
    run(tools / "actionlint", f"-shellcheck={tools}/shellcheck", *files, cwd=PROJECT)


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_each_link_of_the_manual_leads_somewhere():
    for page in (*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )
