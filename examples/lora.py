"""ASHA over LoRA on a pretrained model. Kill it at any moment and run it again.

Needs `pip install "trialstore[transformers]" peft`. The task is to tell from a docstring's first
line which package of Python's standard library it is from. The frozen base is stored once.
"""

import ast
import random
import sysconfig
from pathlib import Path

import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

import trialstore

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "logging", "unittest")


def docstrings(package):
    files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    texts = (ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef))
    return sorted({text.splitlines()[0] for text in texts if text})


def examples(tokenizer, per_package):
    """Three quarters to train on, and the rest."""
    chance = random.Random(0)
    rows = [
        {**tokenizer(text, truncation=True, max_length=16), "labels": label}
        for label, package in enumerate(PACKAGES)
        for text in chance.sample(docstrings(package), per_package)
    ]
    chance.shuffle(rows)
    return rows[len(rows) // 4 :], rows[: len(rows) // 4]


def build():
    base = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(PACKAGES))
    return get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8, lora_dropout=0.1))


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


def main(rates=(3e-4, 1e-2, 3e-3), per_package=100, epochs=4):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    train, validation = examples(tokenizer, per_package)

    def objective(trial, run):
        arguments = TrainingArguments(
            learning_rate=trial.suggest_float("lr", 1e-4, 1e-2, log=True),
            num_train_epochs=epochs,
            per_device_train_batch_size=16,
            warmup_steps=5,
            eval_strategy="epoch",
            dataloader_pin_memory=False,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = transformers.Trainer(
            build(),
            arguments,
            train_dataset=train,
            eval_dataset=validation,
            processing_class=tokenizer,
            compute_metrics=accuracy,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trialstore.transformers.train(run, trainer, monitor="eval_accuracy")
        return run.value

    experiment = trialstore.Store("runs").experiment("docstrings", "lora", direction="maximize")
    # A sampler is reseeded after a restart. With a queue, a killed search ends as it would have.
    study = trialstore.open_study(experiment)
    for lr in rates:
        study.enqueue_trial({"lr": lr}, skip_if_exists=True)
    scheduler = trialstore.ASHA()
    trialstore.optimize(objective, experiment, n_trials=len(rates), scheduler=scheduler, seed=0)

    best = experiment.best()
    print(f"Best trial: {best.trial.id} at epoch {best.step}, with {best.trial.params}")
    print(f"Validation accuracy {best.value:.4f}")
    print(experiment.usage())
    print("For the adapter and its tokenizer: trialstore export runs/docstrings/lora adapter/")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main()
