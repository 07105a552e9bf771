"""Fine-tunes a Hugging Face encoder to tell good reviews from bad, and chooses it by ROC AUC.

Run it with `python examples/text_classifier.py [MODEL]`. The new head trains alone at first, and a
hook then thaws the encoder. AUC is no sum over samples, so `ds.Rows` collects the scores.
"""

import random
import sys

import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import distsess as ds

THINGS = ["film", "book", "meal", "hotel", "concert", "service", "plot", "room", "coffee", "play"]
GOOD = ["good", "great", "superb", "lovely", "pleasant", "excellent", "charming", "delightful"]
BAD = ["bad", "awful", "dull", "poor", "dreadful", "terrible", "boring", "horrible"]


def reviews():
    """Each with its label. A "not" turns the meaning round, so no single word gives it away."""
    return [
        (f"{start} {thing} was {'not ' * negated}{word}", int((word in GOOD) != negated))
        for start in ("the", "this", "our")
        for thing in THINGS
        for word in GOOD + BAD
        for negated in (False, True)
    ]


class Reviews(ds.Task):
    def __init__(self, pretrained="distilbert/distilbert-base-uncased"):
        self.pretrained = pretrained
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained)

    def model(self):
        return AutoModelForSequenceClassification.from_pretrained(self.pretrained, num_labels=2)

    def dataset(self, split):
        rows = reviews()
        random.shuffle(rows)  # seeded alike for every split
        return {"train": rows[:640], "validation": rows[640:800], "test": rows[800:]}[split]

    def collate(self, samples):
        texts, labels = zip(*samples, strict=True)
        return self.tokenizer(list(texts), padding=True, return_tensors="pt"), torch.tensor(labels)

    def measure(self, model, batch):
        tokens, labels = batch
        logits = model(**tokens).logits
        return {
            "loss": ds.metrics.cross_entropy(logits, labels),
            "score": ds.Rows(logits[:, 1] - logits[:, 0]),
            "label": ds.Rows(labels),
        }

    def summarize(self, sums):
        means = super().summarize(sums)
        if "score" in sums:  # rows are there in evaluation only
            means["auc"] = roc_auc_score(sums["label"].values, sums["score"].values)
        return means

    def predict(self, model, batch):
        return model(**batch[0]).logits.softmax(1)[:, 1]


class Thaw(ds.Hook):
    def __init__(self, at):
        self.at = at

    def before_update(self, model, progress):
        model.base_model.requires_grad_(progress.updates >= self.at)


config = ds.Config(
    run_dir="runs/reviews",
    batch={"size": 16},
    optimizer={"name": "adamw", "lr": 1e-4},
    validation={"metric": "auc", "every": "20 updates", "readings": 1},
    stop={"max_updates": 60},
)

if __name__ == "__main__":
    print(ds.TrainingSession(config, Reviews(*sys.argv[1:]), hooks=[Thaw(at=20)]).train().test)
