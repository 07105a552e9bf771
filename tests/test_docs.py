import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
import torch

import distsess as ds
from distsess.cli import demo
from distsess.cli.app import app
from distsess.config.text import parse_yaml
from distsess.engine.optimizers import check_optimizer
from distsess.store.record import read_run
from distsess.tasks.registry import BUILT_IN, build_task
from docs import generate_configuration
from tests.support.outside import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(?:Save this as\s`(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", re.S | re.M)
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
def follow(tmp_path, monkeypatch, capfd):
    """Does what pages say, in order, beside the checkout's examples. Returns what they print."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for module in ("office", "mirroring"):  # trackers are tested elsewhere
        monkeypatch.setattr(f"distsess.worker.{module}.open_mirrors", lambda *_, **__: [])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name in ("examples", "configs", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)

    def run(*pages):
        names = {}
        for page in pages:
            for file, language, block in EXAMPLE.findall((ROOT / page).read_text()):
                if file:
                    Path(file).write_text(block)
                if language == "python":
                    exec(block, names)
                elif language == "yaml" and block.startswith("run_dir:") and not file:
                    Path("example.yaml").write_text(block)
                    command("train", "example.yaml")
                elif language == "sh":
                    for line in re.findall(r"^distsess (.*)", block, re.M):
                        command(*shlex.split(line, comments=True))
        return names, capfd.readouterr().out

    return run


def command(*arguments):
    briefly = ["stop.max_updates=1"] if arguments[0] == "train" else []
    assert not app([*arguments, *briefly], standalone_mode=False)


def test_the_first_examples_run(follow):
    names, _ = follow("README.md", "docs/your-own-task.md")
    assert names["result"].state == read_run("runs/wider").result.state == "finished"


def test_the_stream_example_runs(follow):
    names, _ = follow("docs/streams.md")
    assert names["result"].candidate.value < 0.1


def test_the_table_examples_run(follow):
    _, printed = follow("docs/tables.md", "docs/data.md", "docs/tracking.md")
    rows = len(Path("examples/parcels.csv").read_text().splitlines()) - 1
    assert f"[{rows} rows x" in printed


def test_the_metrics_example_runs(follow):
    _, printed = follow("docs/api.md")
    assert re.search(r"{'loss': 0.333\d*, 'rmse': 0.577\d*}", printed)


def test_the_language_model_examples_run(follow, monkeypatch):
    monkeypatch.setattr(demo, "train", lambda config: None)
    demo.demo(Path("demo"))
    names, printed = follow("docs/language-models.md")
    assert len(names["likeliest"]) == 5
    assert len(re.findall("^the function", printed, re.M)) == 3


def test_the_chat_tutorial_runs(follow):
    """With a tiny model, in a folder that has the real one's name."""
    from tests.support.chat import save_chat_model

    peft = pytest.importorskip("peft")
    save_chat_model(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    names, printed = follow("docs/tutorial-chat.md")
    assert re.search("⟦Parcel desk here! .* Over and out.<stop>⟧", printed)
    answer = names["reply"]["generated_text"][-1]["content"]
    assert answer.strip() and printed.count(answer) == 2  # from `sample`, and from the export
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    ids = torch.arange(9)[None]
    torch.testing.assert_close(adapted(ids).logits, names["desk"].model(ids).logits)


def test_our_side_of_each_comparison_runs(follow):
    from tests.support.chat import ragged_chats, save_chat_model, write_rows

    write_rows(Path("chats.jsonl"), ragged_chats(4))
    rows = torch.utils.data.TensorDataset(torch.eye(64), torch.arange(64) % 10)
    names = {"ds": ds, "nn": torch.nn, "train": rows, "validation": rows}
    names["name"] = save_chat_model(Path("model"))
    for block in blocks(ROOT / "docs/coming-from.md", "diff"):
        exec("\n".join(re.findall(r"^\+(.*)", block, re.M)), names)
        assert names.pop("result").reason == "max_epochs"
    assert len(list(Path("runs").iterdir())) == 2


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert set(ds.__all__) <= set(listed)


def test_the_configuration_reference_is_current():
    assert generate_configuration.PAGE.read_text() == generate_configuration.page()
