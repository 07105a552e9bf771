"""Which tokens of a row are trained, under templates of every kind."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distsess as ds
from distsess.planning.dry_run import try_run
from distsess.tasks.causal_lm import CausalLM
from tests.support.chat import TURNS, chat, prepared_on, save_chat_model, transformers, write_rows
from tests.support.toy import settings

TWO = {"messages": chat("Hi", "Yes", "Yes", "No é")}
MARKED = (
    "<start>user\nHi<stop>\n<start>assistant\n⟦Yes<stop>⟧\n"
    "<start>user\nYes<stop>\n<start>assistant\n⟦No é<stop>⟧"
)
PROMPT = "{% if add_generation_prompt %}<start>assistant\n{% endif %}"


def with_marks(inside):
    other = "<start>{{ m.role }}\n{{ m.content }}<stop>\n"
    choice = "{% if m.role == 'assistant' %}" + inside + "{% else %}" + other + "{% endif %}"
    return "{% for m in messages %}" + choice + "{% endfor %}" + PROMPT


def marked(tmp_path, rows, template=TURNS, adds_start=False, **arguments):
    model = save_chat_model(tmp_path / "model", template=template, adds_start=adds_start)
    task = prepared_on(tmp_path, rows, model, **arguments)
    return [task._encoder.marked(sample.tokens) for sample in task.dataset("train")]


@pytest.mark.parametrize(
    "template",
    [
        TURNS,
        TURNS.replace(PROMPT, ""),
        with_marks(
            "<start>assistant\n{% generation %}{{ m.content }}<stop>{% endgeneration %}\n\n"
        ),
        with_marks("<start>assistant\n{% generation %}{{ m.content }}{% endgeneration %}<stop>\n"),
        with_marks("{% generation %}<start>assistant\n{{ m.content }}<stop>\n{% endgeneration %}"),
        TURNS.replace("{% if add_generation_prompt %}", "{% if true %}"),
        TURNS.replace("{% endif %}", "{% else %}<eos>{% endif %}"),
        TURNS.replace("assistant\n{% endif %}", "assistant\n(think){% endif %}"),
    ],
    ids=[
        *("no marks", "no prompt", "marks", "marks without the end", "marks with the header"),
        *("always prompts", "ends the text", "prompts for more than it writes"),
    ],
)
def test_answers_and_their_end_token_alone_are_trained(tmp_path, template):
    assert marked(tmp_path, [TWO], template) == [MARKED]


def test_a_template_may_rewrite_earlier_turns(tmp_path):
    """As those of reasoning models drop all but the last answer's thoughts."""
    content = "{{ m.content if loop.last else m.content.split('|')[-1] }}"
    rows = [{"messages": chat("a", "why|b", "c", "since|d")}]
    assert marked(tmp_path, rows, TURNS.replace("{{ m.content }}", content)) == [
        "<start>user\na<stop>\n<start>assistant\n⟦b<stop>⟧\n"
        "<start>user\nc<stop>\n<start>assistant\n⟦since|d<stop>⟧"
    ]


def test_a_template_may_move_the_system_message_to_the_last_question(tmp_path):
    template = (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}["
        "{{ messages[0].content if loop.revindex <= 2 and messages[0].role == 'system' }}"
        "{{ m.content }}]"
        "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    rows = [{"messages": [{"role": "system", "content": "S:"}, *chat("a", " b ", "c", "d")]}]
    expected = ["<bos>[a] ⟦b<eos>⟧[S:c] ⟦d<eos>⟧"]
    assert marked(tmp_path, rows, template, adds_start=True) == expected


def test_the_next_speakers_token_may_end_an_answer(tmp_path):
    speaker = "{{ '<start>' if m.role == 'assistant' else '<stop>' }}"
    template = "{% for m in messages %}" + speaker + "{{ m.content }}{% endfor %}"
    assert marked(tmp_path, [TWO], template) == ["<stop>Hi<start>⟦Yes<stop>⟧Yes<start>⟦No é<stop>⟧"]


def test_an_answer_may_quote_the_template_or_be_empty(tmp_path):
    rows = [{"messages": chat("<start>assistant\nx", "a<stop>\nb", "c", "")}]
    assert marked(tmp_path, rows) == [
        "<start>user\n<start>assistant\nx<stop>\n<start>assistant\n⟦a<stop>\nb<stop>⟧\n"
        "<start>user\nc<stop>\n<start>assistant\n⟦<stop>⟧"
    ]


def test_a_call_is_trained_and_its_result_is_not(tmp_path):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments.a }})"
    calls += "{% endfor %}<stop>"
    template = "{{ tools[0].name if tools }}{{ mood }}" + TURNS.replace("<stop>", calls)
    function = {"name": "add", "arguments": '{"a": 2}'}
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}
    messages = [*chat("a"), call, {"role": "tool", "content": "3"}, *chat("", "b")[1:]]
    row = {"messages": messages, "tools": '[{"name": "T"}]', "chat_template_kwargs": {"mood": "!"}}
    assert marked(tmp_path, [row], template) == [
        "T!<start>user\na<stop>\n<start>assistant\n⟦add(2)<stop>⟧\n"
        "<start>tool\n3<stop>\n<start>assistant\n⟦b<stop>⟧"
    ]
    with pytest.raises(ds.InputError, match=r"line 1: .* leaves out the tool calls of message 2"):
        marked(tmp_path, [row])


def test_the_date_in_a_template_stands_still(tmp_path):
    [text] = marked(tmp_path, [TWO], "{{ strftime_now('%d %b %Y') }}" + TURNS)
    assert text == f"01 Jan 2025{MARKED}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "the model has none"),
        (TURNS.replace("<stop>\n", "\nuser:"), "no end token"),
        (TURNS.replace("m.content", "m.content | upper"), "each answer once"),
        (TURNS.replace("{{ m.content }}", "{{ m.content * 2 }}"), "each answer once"),
        (TURNS.replace("in messages", "in messages[-2:]"), "each answer once"),
        ("{{ messages | map(attribute='content') | join | length }}" + TURNS * 2, "answer once"),
        ("{{ raise_exception('no chats today') }}", "no chats today"),
    ],
)
def test_a_template_that_hides_its_answers_is_refused(tmp_path, template, cause):
    with pytest.raises(ds.InputError, match=f"line 1: the chat template .*{cause}.*chat_template"):
        marked(tmp_path, [TWO], template)
    (tmp_path / "model" / "chat_template.jinja").write_text(TURNS)
    task = prepared_on(tmp_path, [TWO], str(tmp_path / "model"))
    assert task.explain_data({"train": task.dataset("train")})["example"] == MARKED


def test_only_the_completion_of_a_prompt_is_trained(tmp_path):
    rows = [
        {"prompt": "Hi", "completion": "Yes"},
        {"prompt": TWO["messages"][:3], "completion": TWO["messages"][3:]},
    ]
    assert marked(tmp_path, rows) == [
        "<start>user\nHi<stop>\n<start>assistant\n⟦Yes<stop>⟧",
        MARKED.replace("⟦Yes<stop>⟧", "Yes<stop>"),
    ]


@pytest.mark.parametrize(("adds_start", "start"), [(False, ""), (True, "<bos>")])
def test_a_base_model_takes_a_prompt_and_its_completion_end_to_end(tmp_path, adds_start, start):
    rows = [{"prompt": "1+1=", "completion": end} for end in ("2", "2<eos>")]
    assert marked(tmp_path, rows, None, adds_start) == [f"{start}1+1=⟦2<eos>⟧"] * 2


def test_a_word_that_takes_in_the_space_before_it_is_trained(tmp_path):
    """SentencePiece also opens a text with a space, but not after a token that is spelt out."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *"qyes:", "▁y", "▁ye", "▁yes"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    merges = [("▁", "y"), ("▁y", "e"), ("▁ye", "s")]
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    tokenizer.save_pretrained(tmp_path / "model")
    transformers.LlamaConfig(vocab_size=len(pieces)).save_pretrained(tmp_path / "model")
    task = prepared_on(tmp_path, [{"prompt": "q: ", "completion": "yes"}], str(tmp_path / "model"))
    batch = task.collate(list(task.dataset("train")))
    assert batch.inputs.tolist() == [tokenizer.encode("q: yes")]
    assert tokenizer.convert_ids_to_tokens(batch.targets) == ["▁yes", "</s>"]
    assert task._encoder.prompt("q: ")[0] == tokenizer.encode("q: yes")[:-1]


def test_an_answer_with_no_weight_is_only_read(tmp_path):
    messages = [TWO["messages"][0], TWO["messages"][1] | {"weight": 0}, *TWO["messages"][2:]]
    assert marked(tmp_path, [{"messages": messages}]) == [
        MARKED.replace("⟦Yes<stop>⟧", "Yes<stop>")
    ]


def test_a_text_beside_a_chat_is_warned_of(tmp_path, caplog):
    assert marked(tmp_path, [{"text": "Hi", **TWO}]) == ["H⟦i<eos>⟧"]
    assert "1 train rows hold a chat as well as task.field" in caplog.text
    assert marked(tmp_path, [{"text": "Hi", **TWO}], field="none") == [MARKED]


def test_a_text_gets_the_tokenizers_own_start_and_no_marker_twice(tmp_path):
    rows = [{"text": text} for text in ("ab", "<bos>ab", "ab<eos>", "<bos>ab<eos>")]
    assert marked(tmp_path / "adds", rows, adds_start=True) == ["<bos>⟦ab<eos>⟧"] * 4
    assert marked(tmp_path / "not", rows) == ["a⟦b<eos>⟧", "<bos>⟦ab<eos>⟧"] * 2


def test_chats_as_users_save_them_give_the_same_tokens(tmp_path):
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in TWO["messages"]]
    rows = [
        {"messages": parts},
        {"messages": list(map(json.dumps, TWO["messages"]))},
        {"messages": json.dumps(TWO["messages"])},
        {"messages": chat("Hi", "Yes", "Yes", "No e\u0301"), "prompt": "Hi", "text": None},
        {"messages": [*TWO["messages"], *chat("and no answer")]},
    ]
    assert marked(tmp_path, rows) == [MARKED] * 5
    table = pa.table({"messages": [TWO["messages"], None], "text": [None, "ab"], "id": [1, 2]})
    pq.write_table(table, tmp_path / "a.parquet")
    task = CausalLM(model=tmp_path / "model", train=tmp_path / "a.parquet")
    task.prepare()
    facts = task.explain_data({"train": task.dataset("train")})
    assert (facts["example"], facts["train"]["chats"], facts["train"]["texts"]) == (MARKED, 1, 1)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": "hello"}, "expected a list under 'messages'"),
        (
            {"messages": [{"from": "human", "value": "a"}]},
            "entry 1 of .* must have a .role.",
        ),
        ({"messages": chat("a", 7)}, "entry 2 of 'messages'"),
        ({"messages": chat("a", [{"type": "image"}])}, "entry 2 of 'messages'"),
        ({"messages": chat("a", "\ud83d")}, "half of a surrogate pair"),
        ({"prompt": "a", "completion": None}, "has a 'prompt' and no 'completion'"),
        ({"messages": [{"role": "Assistant", "content": "a"}]}, "must be 'assistant'"),
        ({"messages": [{"role": "user", "content": "a", "weight": 0.5}]}, "'weight' of 0 or 1"),
        ({"conversations": []}, "neither 'messages' nor"),
        ({**TWO, "tools": 3}, "expected a list under 'tools'"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, problem):
    with pytest.raises(ds.InputError, match=f"rows.jsonl, line 2: .*{problem}"):
        marked(tmp_path, [TWO, row])


def test_the_dry_run_shows_a_sample_and_counts_what_is_lost(tmp_path, capfd):
    rows = [TWO, {"messages": chat("a", "b" * 80)}, {"messages": chat("a" * 80, "b")}]
    rows += [{"messages": chat("no answer")}, {"messages": []}]
    task = {"name": "causal_lm", "model": save_chat_model(tmp_path / "model")}
    task |= {"train": write_rows(tmp_path / "a.jsonl", rows), "sequence_length": 60}
    plan = try_run(settings(tmp_path / "run", task=task), fresh=False)
    # 20 tokens come before the b's, of which 41 fit; 39 and the end token do not. The third row
    # loses its b and its end token.
    counts = {"texts": 0, "chats": 5, "cut": 2, "answer_tokens_cut": 42, "no_answer": 3}
    assert plan["data"] == {"example": MARKED, "train": counts}
    assert plan["samples"] == {"train": 2}
    said = capfd.readouterr().err
    assert said.count("2 of 5 train chats are cut at 60 tokens, which loses 42") == 1
    assert "3 of 5 train chats are left out" in said

    plan = try_run(settings(tmp_path / "run", task=task | {"sequence_length": 200}), fresh=False)
    assert plan["data"]["train"] == counts | {"cut": 0, "answer_tokens_cut": 0, "no_answer": 2}


def test_predictions_line_up_with_rows_that_have_no_answer(tmp_path):
    task = prepared_on(tmp_path, [{"messages": chat("a")}, TWO, {"text": ""}])
    model, data = task.model(), task.read_for_prediction(str(tmp_path / "rows.jsonl"))
    assert task.predict(model, task.collate(list(data)))["targets"] == [0, 4 + 6, 0]
    assert task.predict(model, task.collate([data[0]]))["log_probability"] == [0]
