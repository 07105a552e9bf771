import re

import pytest

import distsess as ds
from distsess.control.config_text import parse_yaml
from distsess.engine.optimizers import check_optimizer
from distsess.tasks.registry import BUILT_IN, build_task
from docs import generate_configuration
from tests.support.outside import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def check(config):
    check_optimizer(config.optimizer)
    if config.task and config.task.name in BUILT_IN:
        assert isinstance(build_task(config.task), ds.Task)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_shipped_configurations_load(path):
    config = ds.Config.from_yaml(path)
    assert config.task
    check(config)


@each_page
def test_configurations_in_the_docs_load(page):
    for block in blocks(page, "yaml"):
        data = parse_yaml(block, page.name)
        if data.keys() & ds.Config.model_fields.keys():
            check(ds.Config(**{"run_dir": "run"} | data))


@pytest.mark.parametrize("name", ["README.md", "docs/your-own-task.md"])
def test_python_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distsess.launch.worker.open_mirror", lambda *_: None)  # tested elsewhere
    names = {}
    exec("\n".join(blocks(ROOT / name, "python")), names)
    assert names["result"].state == "finished"


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_configuration_reference_is_current():
    assert generate_configuration.PAGE.read_text() == generate_configuration.page()
