"""Teaches a Hugging Face language model to count on, and logs what it writes at each validation.

Run it with `python examples/generated_text.py [MODEL]`, then see the run's artifacts in MLflow.
`ds.Rows` brings the texts from every worker to the callback, and `ds.Log` records them.
"""

import random
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import distsess as ds


class Counting(ds.Task):
    def __init__(self, pretrained="distilbert/distilgpt2"):
        self.pretrained = pretrained
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def model(self):
        return AutoModelForCausalLM.from_pretrained(self.pretrained)

    def dataset(self, split):
        rows = [(f"after {n} come", f" {n + 1} and {n + 2}") for n in range(200)]
        random.shuffle(rows)  # seeded alike for every split
        return {"train": rows[16:], "validation": rows[:16]}.get(split)

    def collate(self, samples):
        prompts = [prompt for prompt, _ in samples]
        texts = [prompt + answer + self.tokenizer.eos_token for prompt, answer in samples]
        return prompts, self.tokenizer(texts, padding=True, return_tensors="pt")

    def measure(self, model, batch):
        prompts, tokens = batch
        real = tokens["attention_mask"][:, 1:].bool()
        logits, targets = model(**tokens).logits[:, :-1][real], tokens["input_ids"][:, 1:][real]
        sums = {"loss": ds.metrics.cross_entropy(logits, targets)}
        if not model.training:
            sums |= {"prompt": ds.Rows(prompts), "written": ds.Rows(self.write(model, prompts))}
        return sums

    def predict(self, model, batch):
        return model(**batch[1]).logits

    def write(self, model, prompts):
        tokens = self.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        end = self.tokenizer.eos_token_id
        ids = model.generate(**tokens.to(model.device), max_new_tokens=6, pad_token_id=end)
        new = ids[:, tokens["input_ids"].shape[1] :]
        return self.tokenizer.batch_decode(new, skip_special_tokens=True)


def log_texts(event):
    if isinstance(event, ds.Validated):
        return ds.Log("texts", {name: rows.values for name, rows in event.rows.items()})
    return None


config = ds.Config(
    run_dir="runs/counting",
    batch={"size": 8},
    optimizer={"name": "adamw", "lr": 1e-4},
    validation={"every": "20 updates", "readings": 1},
    stop={"max_updates": 40},
)

if __name__ == "__main__":
    ds.TrainingSession(config, Counting(*sys.argv[1:]), callbacks=[log_texts]).train()
