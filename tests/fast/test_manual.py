"""What can be checked of the manual without running it."""

import json
import re
import shlex
from pathlib import Path

import boto3
import pytest
import typer
import yaml

from omni_sm_serve import models
from omni_sm_serve.cli import app

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", ROOT / "examples/README.md", *ROOT.glob("docs/*.md")]}


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall("(?m)^#+ (.*)", PAGES[page])
    }


def test_every_link_leads_somewhere_and_every_page_is_in_the_index():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert anchor in anchors(target) if anchor else target.exists(), f"{page.name}: {file}#{anchor}"
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}) |" not in PAGES[ROOT / "README.md"]] == []


def test_every_command_has_the_options_that_the_manual_gives_it():
    commands = typer.main.get_command(app).commands
    found = re.findall(r"(?m)^(?:\$ )?omni-sm-serve (\w+) ([^|\n]*)", "\n".join(PAGES.values()).replace("\\\n", ""))
    assert len(found) > 20
    for name, rest in found:
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in shlex.split(rest, comments=True) if word.startswith("--")} <= known, rest


def test_table_of_models_and_their_presets_follow_the_suite():
    rows = {row.split("`")[1]: row for row in PAGES[ROOT / "docs/models.md"].splitlines() if row.startswith("| `")}
    groups = yaml.safe_load((ROOT / "suites/models.yml").read_text())["smoke-test"].values()
    for entry in (entry for group in groups for entry in group):
        row, preset = rows[name := entry.get("s3_model", entry["name"])], models.presets()[name]
        settings = {f"SM_VLLM_{it[2:].upper().replace('-', '_')}": "true" for it in entry.get("extra_args", "").split()}
        assert preset.settings == settings
        facts = [entry["route"], f"{preset.hub_id}`", f"{preset.instance_type}`", *(f"{it}=true" for it in settings)]
        assert [fact for fact in facts if f"`{fact}" not in row] == []


@pytest.mark.parametrize("service", ["ecr", "cloudwatch", "logs"])
def test_roles_policy_is_json_and_names_real_actions(service):
    policy = json.loads(re.search(r"<<POLICY(.*)POLICY", PAGES[ROOT / "docs/getting-started.md"], re.S)[1])
    actions = [action.split(":") for statement in policy["Statement"] for action in statement["Action"]]
    named = {name for owner, name in actions if owner == service}
    assert set() < named <= set(boto3.client(service).meta.service_model.operation_names)
