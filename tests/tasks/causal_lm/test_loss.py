"""The loss against transformers' own: in chunks, with a router, and packed."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

import distsess as ds
from distsess.tasks.causal_lm import loss, packing
from distsess.tasks.causal_lm.batch import ID, documents_of
from tests.support.chat import (
    library_loss,
    prepared_on,
    ragged_chats,
    save_chat_model,
    transformers,
)
from tests.support.text import whole

ROWS = ragged_chats(7)
ROUTED = {"output_router_logits": True, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.3}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 8},
    "mistral": {"sliding_window": 20},
    "gemma2": {"final_logit_softcapping": 0.5},
    "mixtral": ROUTED | {"num_local_experts": 4},
    "qwen3_moe": ROUTED | {"num_experts": 4, "moe_intermediate_size": 8},
    "granitemoe": ROUTED | {"num_local_experts": 4, "logits_scaling": 4.0},
}


@pytest.fixture
def in_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", {"cpu": 1})
    monkeypatch.setattr(loss, "_FEWEST_TARGETS_AT_ONCE", 17)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("kind", FAMILIES)
def test_loss_and_gradient_are_transformers_own(tmp_path, in_chunks, kind, pack):
    folder = save_chat_model(tmp_path / "model", kind, **FAMILIES[kind])
    task = prepared_on(tmp_path, ROWS, folder, pack=pack, sequence_length=160)
    model, data = task.model().eval(), task.dataset("train")
    assert (len(data) < len(ROWS)) == pack
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected, count = library_loss(reference, task.tokenizer, ROWS)

    made = []
    model.get_output_embeddings().register_forward_hook(lambda *all: made.append(all[2].shape[1]))
    sums = task.measure(model, whole(task, data))
    assert sums["loss"].count == count
    assert max(made) == 17 and count <= sum(made) <= count + 2
    torch.testing.assert_close((sums["loss"].total / count).float(), expected)
    torch.testing.assert_close(
        torch.autograd.grad(sums["loss"].total / count, list(model.parameters())),
        torch.autograd.grad(expected, list(reference.parameters())),
        rtol=1e-3,
        atol=1e-5,
    )
    with torch.no_grad():
        metrics = task.summarize(task.measure(model, whole(task, data)))
    assert metrics["loss"] == pytest.approx(expected.item())
    reference.config.output_router_logits = False
    of_text, _ = library_loss(reference, task.tokenizer, ROWS)
    assert metrics["perplexity"] == pytest.approx(of_text.exp().item(), rel=1e-5)
    assert (metrics.get("router_loss", 0) > 0.1) == ("output_router_logits" in FAMILIES[kind])


def test_a_files_weight_scales_the_gradient_of_each_chunk(tmp_path, in_chunks):
    task = prepared_on(tmp_path, ROWS)
    model, samples = task.model(), list(task.dataset("train"))

    def gradient(samples):
        total = task.measure(model, task.collate(samples))["loss"].total
        return torch.autograd.grad(total, model.lm_head.weight)[0]

    mixed = [*samples[:3], *(sample._replace(weight=0.25) for sample in samples[3:])]
    torch.testing.assert_close(gradient(mixed), gradient(samples[:3]) + gradient(samples[3:]) / 4)


def test_long_documents_are_cut_alike_packed_or_not(tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "_POSITIONS_AT_ONCE", 70)
    rows = [{"text": "abcde " * length} for length in (1, 23, 2, 9, 4)]
    found = []
    for pack in (False, True):
        task = prepared_on(tmp_path, rows, pack=pack, sequence_length=32)
        with torch.no_grad():
            found.append(task.measure(task.model(), whole(task, task.dataset("train"))))
    assert found[0]["loss"].count == found[1]["loss"].count == found[1]["tokens"].total == 6 * 39
    torch.testing.assert_close(found[0]["loss"].total, found[1]["loss"].total, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("kind", "sizes", "fault"),
    [
        ("mamba", {}, "see the one before"),
        ("bloom", {}, "see the one before"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "see the one before"),
        ("llama", {"attention_chunk_size": 64}, "counted from the row's start"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "restart its positions"),
    ],
)
def test_packing_is_refused_where_documents_would_meet(tmp_path, kind, sizes, fault):
    folder = save_chat_model(tmp_path / "model", kind, **sizes)
    with pytest.raises(ds.InputError, match=f"task.pack: a {kind} .*{fault}.*task.pack: false"):
        prepared_on(tmp_path, ROWS, folder, pack=True)
    task = prepared_on(tmp_path, ROWS, folder, pack=False)
    assert len(task.dataset("train")) == len(ROWS)


def test_rows_are_nearly_full_and_hold_every_document_once(monkeypatch):
    monkeypatch.setattr(packing, "_ROWS_AT_ONCE", 200)
    draw, counts = random.Random(0), Counter()
    lengths = [min(513, 2 + round(draw.lognormvariate(4.7, 0.7))) for _ in range(2000)]
    documents = [np.full(length, number, np.int32) for number, length in enumerate(lengths)]
    rows = [documents_of(row) for row in packing.packed(documents, 512, counts)]
    found = sorted((each & ID).tolist() for row in rows for each in row)
    assert found == [each.tolist() for each in documents]
    used = [sum(len(each) - 1 for each in row) for row in rows]
    assert max(used) == 512 and sum(used) > 0.98 * 512 * len(rows)
    assert counts == {"positions_used": sum(used), "positions": 512 * len(rows)}


def test_a_row_is_filled_exactly_where_longest_first_would_leave_a_gap():
    documents = [np.zeros(size + 1, np.int32) for size in (5, 4, 3, 3, 3, 2)]
    rows = [documents_of(row) for row in packing.packed(documents, 10, Counter())]
    assert sorted([len(each) - 1 for each in row] for row in rows) == [[4, 3, 3], [5, 2, 3]]


def test_mpt_is_given_no_more_than_it_can_read(tmp_path):
    folder = save_chat_model(tmp_path / "model", "mpt", max_seq_len=16)
    task = prepared_on(tmp_path, [{"text": "a" * 50}], folder)
    assert task.measure(task.model(), whole(task, task.dataset("train")))["loss"].count == 50
