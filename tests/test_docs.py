import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import distsess as ds
from distsess.cli import demo
from distsess.cli.app import app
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


@pytest.fixture
def run_python_of(tmp_path, monkeypatch):
    """Runs a page's Python blocks in a folder that has the checkout's examples."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distsess.launch.worker.open_mirror", lambda *_: None)  # tested elsewhere
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def run(name):
        names = {}
        exec("\n".join(blocks(ROOT / name, "python")), names)
        return names

    return run


def train_briefly(config):
    ds.TrainingSession(config.updated({"stop": {"max_updates": 1}})).train()


@pytest.mark.parametrize("name", ["README.md", "docs/your-own-task.md"])
def test_the_first_examples_run(name, run_python_of):
    assert run_python_of(name)["result"].state == "finished"


def test_the_table_examples_run(run_python_of, capsys):
    run_python_of("docs/tables.md")
    assert re.search(r"{'loss': 0.333\d*, 'rmse': 0.577\d*}", capsys.readouterr().out)


def test_the_language_model_example_runs(run_python_of, monkeypatch):
    monkeypatch.setattr(demo, "train", lambda config: None)
    demo.demo(Path("demo"))
    page = "docs/language-models.md"
    train_briefly(ds.Config(**parse_yaml(blocks(ROOT / page, "yaml")[0], page)))
    assert len(run_python_of(page)["likeliest"]) == 5


def test_the_mlflow_example_runs(run_python_of, capsys):
    train_briefly(ds.Config.from_yaml(ROOT / "configs/table.yaml"))
    export = ["export", "runs/table", "exports/model", "--format", "mlflow"]
    assert CliRunner().invoke(app, export).exit_code == 0
    run_python_of("docs/tracking.md")
    rows = len(Path("examples/parcels.csv").read_text().splitlines()) - 1
    assert f"[{rows} rows x" in capsys.readouterr().out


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
