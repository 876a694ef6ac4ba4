"""Tune a head on a frozen pretrained model. Every checkpoint is whole; the backbone is stored once.

Needs `pip install transformers`. The task is a toy: tell sentences about animals from sentences
about vehicles, with nouns that training has not seen.
"""

import itertools

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

import trialstore

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NOUNS = (
    ["cat", "horse", "sparrow", "wolf", "otter", "goat"],
    ["bus", "tractor", "ferry", "bicycle", "tram", "lorry"],
)
FRAMES = ["I saw a {} today.", "The {} was by the river.", "Whose {} is that?"]


def examples(tokenizer, nouns):
    rows = [(noun, label) for label, group in enumerate(NOUNS) for noun in group[nouns]]
    pairs = list(itertools.product(FRAMES, rows))
    texts = [frame.format(noun) for frame, (noun, _) in pairs]
    labels = torch.tensor([label for _, (_, label) in pairs])
    return tokenizer(texts, padding=True, return_tensors="pt"), labels


class Classifier(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.backbone = AutoModel.from_pretrained(MODEL).requires_grad_(False)
        width = self.backbone.config.hidden_size
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, 2))

    def forward(self, tokens):
        mask = tokens["attention_mask"].unsqueeze(-1)
        return self.head((self.backbone(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))


def objective(trial):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens, labels = examples(tokenizer, slice(4))
    new_tokens, new_labels = examples(tokenizer, slice(4, None))
    model = Classifier(trial.suggest_float("dropout", 0, 0.5))
    lr = trial.suggest_float("lr", 1e-3, 1e-1, log=True)
    optimizer = torch.optim.AdamW(model.head.parameters(), lr)

    for epoch in trialstore.loop(range(6)):
        model.head.train()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), labels).backward()
        optimizer.step()
        model.head.eval()
        loss = nn.functional.cross_entropy(model(new_tokens), new_labels).item()
        trial.report(loss, epoch)
    return loss


def main(n_trials=6):
    experiment = trialstore.Store("runs").experiment("nouns", "minilm")
    scheduler = trialstore.ASHA(min_steps=2)
    trialstore.optimize(objective, experiment, n_trials=n_trials, scheduler=scheduler, seed=0)
    print(f"Best loss {experiment.best().value:.4f}")
    print(experiment.usage())


if __name__ == "__main__":
    main()
