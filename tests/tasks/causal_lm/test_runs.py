"""Whole runs with chats, LoRA and packing."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import distsess as ds
from distsess.candidate import open_candidate
from distsess.cli.app import app
from distsess.config.text import merged
from distsess.engine.state import TrainState
from distsess.export import tensor_files
from distsess.export.formats import export_run
from distsess.feed.seeding import seed_generators
from distsess.planning.dry_run import try_run
from distsess.tasks.causal_lm import CausalLM
from distsess.tracking.console_lines import Pace
from distsess.tracking.series import Series
from tests.support import command, toy
from tests.support.chat import (
    chat,
    labelled,
    library_loss,
    ragged_chats,
    save_chat_model,
    transformers,
    write_rows,
)
from tests.support.outside import ROOT
from tests.support.waiting import wait_until
from tests.tasks.causal_lm.test_loss import FAMILIES

peft = pytest.importorskip("peft")

ROWS, HELD_OUT = ragged_chats(12), ragged_chats(4, seed=1)
WIDE = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}


def arguments(tmp_path, kind="llama", sizes=(), **more):
    return {
        "model": save_chat_model(tmp_path / "model", kind, **dict(sizes)),
        "train": write_rows(tmp_path / "train.jsonl", ROWS),
        "validation": write_rows(tmp_path / "validation.jsonl", HELD_OUT),
        "sequence_length": 160,
        **more,
    }


def configured(run, task, **changes):
    base = {
        "run_dir": run,
        "task": {"name": "causal_lm", **task},
        "batch": {"size": 4},
        "optimizer": {"lr": 0.01},
        "stop": {"max_updates": 3},
        "tracking": {"enabled": False, "every": "1 updates"},
    }
    return ds.Config(**merged(base, changes))


def train(run, task, callbacks=(), **changes):
    return ds.TrainingSession(configured(run, task, **changes), callbacks=callbacks).train()


def load_base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(("kind", "dropless"), [("llama", {}), ("gpt2", ["resid", "attn", "embd"])])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_trains_as_a_plain_peft_loop_and_both_exports_load(tmp_path, kind, dropless):
    sizes = {f"{name}_pdrop": 0.0 for name in dropless}
    task, run = arguments(tmp_path, kind, sizes, lora={"rank": 4}), tmp_path / "run"
    optimizer = {"name": "sgd", "lr": 0.1}
    result = train(run, task, batch={"shuffle": False}, optimizer=optimizer)

    tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
    seed_generators("model", 1)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    plain = peft.get_peft_model(load_base(task["model"]), config)
    before = library_loss(plain, tokenizer, HELD_OUT)[0].item()
    stepper = torch.optim.SGD([p for p in plain.parameters() if p.requires_grad], 0.1)
    for first in (0, 4, 8):
        stepper.zero_grad()
        library_loss(plain, tokenizer, ROWS[first : first + 4])[0].backward()
        stepper.step()
    expected = library_loss(plain, tokenizer, HELD_OUT)[0]
    assert expected < before - 0.01
    assert result.candidate.value == pytest.approx(expected.exp().item(), rel=1e-4)

    shutil.move(task["model"], tmp_path / "moved")
    export_run(str(run), tmp_path / "adapter", "peft")
    export_run(str(run), tmp_path / "merged", "huggingface")
    shutil.move(tmp_path / "moved", task["model"])
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    for model in (adapted, load_base(tmp_path / "merged"), ds.load(run)):
        torch.testing.assert_close(library_loss(model, tokenizer, HELD_OUT)[0], expected)
    exported = [*tmp_path.glob("adapter/*"), *tmp_path.glob("merged/*")]
    assert len({path.stat().st_mode for path in exported}) == 1
    assert load_file(tmp_path / "merged" / "model.safetensors").keys() == (
        load_file(Path(task["model"], "model.safetensors")).keys()
    )


def test_the_adapters_dropout_is_pefts(tmp_path):
    task = CausalLM(**arguments(tmp_path, lora={"dropout": 0.5}))
    task.prepare()
    ours = task.model()
    config = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.5, target_modules="all-linear")
    for name, weight in ours.named_parameters():
        weight.data += "lora_B" in name
    plain = peft.get_peft_model(load_base(task.options.model), config).train()
    plain.load_state_dict(ours.state_dict())

    def logits(model, seed):
        torch.manual_seed(seed)
        return model(input_ids=torch.arange(9)[None]).logits

    torch.testing.assert_close(logits(ours, 1), logits(plain, 1), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(logits(ours, 1), logits(ours, 2))


def test_an_adapter_is_exported_only_for_the_base_that_it_was_trained_on(tmp_path, capfd):
    task, first = arguments(tmp_path, lora=True), tmp_path / "first"
    train(first, task)
    other = save_chat_model(tmp_path / "other", initializer_range=0.1)
    train(tmp_path / "second", task | {"model": other}, init_from=first)
    assert f"stay those of {task['model']}" in capfd.readouterr().err
    export_run(str(tmp_path / "second"), tmp_path / "adapter", "peft")
    assert (
        peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path
        == (task["model"])
    )
    shutil.copy(Path(other, "model.safetensors"), task["model"])
    with pytest.raises(ds.InputError, match=r"does not hold the weights .* --format huggingface"):
        export_run(str(first), tmp_path / "out", "peft")
    export_run(str(first), tmp_path / "out", "huggingface")


def test_the_experts_of_a_mixture_take_an_adapter_without_dropout(tmp_path):
    task = arguments(tmp_path, "qwen3_moe", FAMILIES["qwen3_moe"])
    lora = {"rank": 2, "targets": ["q_proj", "gate_proj", "up_proj"]}
    with pytest.raises(ds.InputError, match=r"task\.lora\.dropout: .*Set it to 0"):
        train(tmp_path / "run", task | {"lora": lora | {"dropout": 0.1}})
    train(tmp_path / "run", task | {"lora": lora})
    assert any("experts.lora_B" in name for name in ds.load(tmp_path / "run").state_dict())


class Shift(ds.Hook):
    def after_update(self, model, progress):
        model.get_input_embeddings().weight.data += 1


@pytest.mark.parametrize(
    ("kind", "hooks", "is_copied"),
    [(CausalLM, [], False), (CausalLM, [Shift()], True), (type("Own", (CausalLM,), {}), [], True)],
)
def test_the_base_is_copied_for_a_commit_if_anything_could_change_it(
    tmp_path, kind, hooks, is_copied
):
    (task := kind(**arguments(tmp_path, lora=True))).prepare()
    state = TrainState(task, model := task.model(), ds.OptimizerConfig(), hooks)
    captured = state.capture()
    before = captured.sha256()
    Shift().after_update(model, None)
    assert (captured.sha256() == before) == is_copied


def test_a_large_model_is_merged_a_part_at_a_time(tmp_path, monkeypatch):
    lora = {"rank": 2, "targets": ["q_proj", "up_proj", "lm_head"]}
    train(tmp_path / "run", arguments(tmp_path, sizes=WIDE, lora=lora))
    export_run(str(tmp_path / "run"), tmp_path / "whole", "huggingface")
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 100_000)
    export_run(str(tmp_path / "run"), tmp_path / "parts", "huggingface")
    assert len(list(tmp_path.glob("parts/*.safetensors"))) > 3
    whole, parts, base = (load_base(tmp_path / name) for name in ("whole", "parts", "model"))
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert not torch.equal(parts.lm_head.weight, base.lm_head.weight)


def test_a_sharded_run_keeps_its_bits_and_one_base_across_resizes(tmp_path):
    lora = {"rank": 2, "dropout": 0.1}
    task = arguments(tmp_path, sizes=WIDE, lora=lora, pack=True, gradient_checkpointing=True)
    base = Path(task["model"], "model.safetensors").stat().st_size

    def on(workers, name, updates):
        changes = {"cluster": {"sharding": "full"}, "checkpoint": {"keep": "all"}}
        changes |= {"reproducible": True, "batch": {"size": 3}, "stop": {"max_updates": updates}}
        changes |= {"optimizer": {"lr": 0.01}, "validation": {"patience": None}}
        return toy.train_on(workers, tmp_path / name, CausalLM(**task), **changes)

    for workers, updates in ((2, 1), (3, 3), (1, 4)):
        resized = on(workers, "resized", updates)
    assert resized.weights_sha256 == on(1, "unbroken", 4).weights_sha256
    sizes = [path.stat().st_size for path in tmp_path.glob("resized/snapshots/*steady.h5")]
    assert base < sum(sizes) < 1.2 * base
    others = [p for p in tmp_path.glob("resized/snapshots/*.h5") if "steady" not in p.name]
    assert max(path.stat().st_size for path in others) < base / 4
    export_run(str(tmp_path / "resized"), tmp_path / "adapter", "peft")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    perplexity = library_loss(adapted, tokenizer, HELD_OUT)[0].exp().item()
    assert resized.candidate.value == pytest.approx(perplexity, rel=1e-4)


class InChunks(CausalLM):
    """Workers are other processes, where no fixture has shrunk the chunks."""

    def measure(self, model, batch):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("distsess.tasks.causal_lm.loss._LOGITS_AT_ONCE", {"cpu": 1})
            patch.setattr("distsess.tasks.causal_lm.loss._FEWEST_TARGETS_AT_ONCE", 9)
            return super().measure(model, batch)


@pytest.mark.parametrize("sharding", [None, "full"])
def test_chunks_and_a_router_give_two_workers_the_gradient_of_one(tmp_path, sharding):
    task = arguments(tmp_path, "mixtral", FAMILIES["mixtral"] | {"tie_word_embeddings": True})
    changes = {"batch": {"micro_size": 2}, "stop": {"max_updates": 2}}
    changes |= {"optimizer": {"name": "sgd", "lr": 0.1}, "validation": {"metric": "loss"}}
    toy.train(tmp_path / "one", CausalLM(**task), **changes)
    toy.train_on(2, tmp_path / "two", InChunks(**task), cluster={"sharding": sharding}, **changes)
    one, two = (ds.load(tmp_path / name, CausalLM(**task)) for name in ("one", "two"))
    torch.testing.assert_close(two.state_dict(), one.state_dict())


def test_gradient_checkpointing_changes_no_bit_and_may_be_switched_on_resume(tmp_path, monkeypatch):
    task = arguments(tmp_path, lora={"dropout": 0.2}, pack=True)
    plain = train(tmp_path / "plain", task)
    train(tmp_path / "run", task, stop={"max_updates": 1})
    layer, passes = transformers.models.llama.modeling_llama.LlamaMLP, []
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda m, x: passes.append(m.training) or forward(m, x))
    switched = train(tmp_path / "run", task | {"gradient_checkpointing": True})
    assert switched.weights_sha256 == plain.weights_sha256
    assert passes.count(True) == 2 * 2 * 2  # updates, layers, and once more for the backward pass


def test_a_roll_back_and_a_resume_leave_the_base_as_it_was(tmp_path, capfd):
    task = arguments(tmp_path, sizes=WIDE, lora=True)
    changes = {"validation": {"every": "2 updates", "min_improvement": 9}}
    unbroken = train(tmp_path / "unbroken", task, stop={"max_updates": 7}, **changes)
    for updates in (4, 7):
        resumed = train(tmp_path / "run", task, stop={"max_updates": updates}, **changes)
    assert resumed.rollbacks and resumed.weights_sha256 == unbroken.weights_sha256
    assert len(list(tmp_path.glob("run/snapshots/*steady.h5"))) == 1
    trained, every = ds.load(tmp_path / "run").get_nb_trainable_parameters()
    assert f"Training {trained:,} of {every:,} parameters" in capfd.readouterr().err
    stored = ds.load(tmp_path / "run").unload().state_dict()
    torch.testing.assert_close(stored, load_base(task["model"]).state_dict(), rtol=0, atol=0)


def test_from_scratch_needs_no_weights_and_follows_the_seed(tmp_path):
    task = arguments(tmp_path, from_scratch=True, pack=True)
    Path(task["model"], "model.safetensors").unlink()
    runs = [train(tmp_path / name, task, seed=int(name[0])) for name in ("1a", "1b", "2")]
    assert runs[0].weights_sha256 == runs[1].weights_sha256 != runs[2].weights_sha256


@pytest.mark.parametrize(
    ("more", "changes", "patience"),
    [
        ({}, {"stop": {"max_epochs": 1}}, None),
        ({}, {"stop": {"max_updates": 3}}, None),
        ({}, {"stop": {"max_updates": 4}}, 0),
        ({}, {"validation": {"patience": 0}}, 0),
        ({"field": "id"}, {}, 0),
        ({"field": "id", "pack": True}, {"stop": {"max_epochs": 1}}, None),
        ({"field": "id", "lora": True}, {}, None),
    ],
)
def test_a_single_epoch_rolls_back_only_if_asked_or_plain(tmp_path, more, changes, patience):
    task = arguments(tmp_path, **more)
    for split in ("train", "validation"):
        write_rows(Path(task[split]), [row | {"id": "plain text"} for row in ROWS])
    plan = try_run(configured(tmp_path / "run", task, **changes), fresh=False)
    assert plan["config"]["validation"]["patience"] == patience


def test_a_run_that_is_extended_past_one_epoch_keeps_its_patience(tmp_path):
    task, validation = arguments(tmp_path), {"every": "1 updates", "min_improvement": 9}
    for updates in (3, 5):
        result = train(tmp_path / "run", task, validation=validation, stop={"max_updates": updates})
    assert (len(result.validations), result.rollbacks) == (5, [])


def test_tokens_a_second_reach_the_console_and_the_trackers(tmp_path):
    task, events = arguments(tmp_path), []
    train(tmp_path / "run", task, [events.append], batch={"shuffle": False})
    first = next(event for event in events if isinstance(event, ds.Trained))
    tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
    assert first.tokens == sum(len(labelled(tokenizer, row["messages"])[0]) - 1 for row in ROWS[:4])
    rate = first.tokens / (first.seconds["data"] + first.seconds["step"])
    assert f"{rate:,.0f} tokens/s" in Pace().describe(first)
    points = {point.key: point.value for point in Series().points(first)}
    assert points["speed/tokens_per_second"] == pytest.approx(rate)


def test_sample_answers_a_prompt_and_stops_at_the_templates_end_token(tmp_path, capsys):
    task, run = arguments(tmp_path), tmp_path / "run"
    for split in ("train", "validation"):
        write_rows(Path(task[split]), [{"messages": chat("hi", "ok!")}] * 4)
    train(run, task, optimizer={"lr": 0.03}, stop={"max_updates": 30, "max_epochs": None})
    sample = ["sample", str(run), "--prompt", "hi", "--count", "1", "--temperature", "0"]
    app(sample, standalone_mode=False)
    assert capsys.readouterr().out == "ok!\n"
    with pytest.raises(ds.InputError, match="not both"):
        app([*sample, "--prefix", "a"], standalone_mode=False)
    with pytest.raises(ds.InputError, match=r"no task\.lora; use --format huggingface"):
        export_run(str(run), tmp_path / "out", "peft")
    export_run(str(run), tmp_path / "out", "huggingface")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    asked = tokenizer.apply_chat_template(
        chat("hi"), add_generation_prompt=True, return_tensors="pt"
    )
    [answered] = load_base(tmp_path / "out").generate(**asked, max_new_tokens=9)
    assert tokenizer.decode(answered).endswith("assistant\nok!<stop>")
    assert open_candidate(str(run)).evaluate(None).counts == {"loss": 4 * 4}


@pytest.mark.parametrize(
    ("more", "problem", "mended"),
    [
        ({"lora": {"targets": ["q_proj", "v"]}}, "ends in 'v'; choose from .*v_proj", ["v_proj"]),
        ({"lora": {"targets": "q_proj("}}, "task.lora.targets: .*choose from", ".*q_proj"),
        ({"lora": {"targets": ["lm_head"]}}, "share their weight.*Leave them out", ["k_proj"]),
        ({"lora": True, "from_scratch": True}, "from_scratch leaves none", "all-linear"),
    ],
)
def test_an_adapter_that_cannot_be_made_is_explained(tmp_path, more, problem, mended):
    task = arguments(tmp_path, sizes=FAMILIES["llama"])
    with pytest.raises(ds.InputError, match=problem):
        train(tmp_path / "run", task | more)
    assert train(tmp_path / "run", task | {"lora": {"targets": mended}}).state == "finished"


@pytest.mark.cluster
@pytest.mark.long
def test_the_shipped_config_is_killed_and_resumed_on_ray(tmp_path):
    """With a tiny model in place of its own."""
    model, run = save_chat_model(tmp_path / "model", max_position_embeddings=512), tmp_path / "run"
    train = ["train", "configs/chat-lora.yaml", f"task.model={model}", f"run_dir={run}", "--json"]
    train += ["tracking.enabled=false", "task.sequence_length=512", "batch.size=8"]
    first = command.start(*train, "cluster.workers=1", "checkpoint.every=1 updates", cwd=ROOT)
    wait_until(lambda: command.committed_updates(run))
    first.kill()
    command.finish(first, -signal.SIGKILL)
    result, said = command.distsess(*train, cwd=ROOT)
    assert "Resuming on 2 workers" in said and not result["rollbacks"]
    export_run(str(run), tmp_path / "adapter", "peft")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    lines = (ROOT / "examples" / "parcel-chats" / "validation.jsonl").read_text().splitlines()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    loss, _ = library_loss(adapted, tokenizer, map(json.loads, lines))
    assert result["candidate"]["value"] == pytest.approx(loss.exp().item(), rel=1e-4)
