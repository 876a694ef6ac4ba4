"""A tiny Transformers set-up, trained plainly or as a trial. Options choose what it has."""

import torch
import transformers
from tokenizers import Tokenizer, models
from transformers import BertConfig, BertForMaskedLM, DataCollatorForLanguageModeling

import trialstore
from tests.helpers.training import seed

IS_VERSION_4 = transformers.__version__.startswith("4.")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
WORDS = {word: index for index, word in enumerate(["[PAD]", "[MASK]", *"abcdefghijklmn"])}
TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.WordLevel(WORDS, "a")), pad_token="[PAD]", mask_token="[MASK]"
)


def rows(count):
    ids = torch.randint(2, 16, (count, 12), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row[: 8 + index % 5].tolist()} for index, row in enumerate(ids)]


def bert(vocabulary=16, width=8):
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}
    return BertForMaskedLM(BertConfig(vocab_size=vocabulary, intermediate_size=width, **sizes))


def lora(vocabulary=16):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["query", "value"], lora_dropout=0.1)
    return get_peft_model(bert(vocabulary), config)


def collator(**options):
    return DataCollatorForLanguageModeling(TOKENIZER, mlm_probability=0.4, **options)


def build(folder, model=bert, parts=dict, kind=transformers.Trainer, **options):
    """`parts` gives more arguments for the trainer, and `options` are its TrainingArguments."""
    seed(0)
    options = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "eval_strategy": "steps",
        "eval_steps": 5,
        "logging_steps": 3,
        "disable_tqdm": True,
        "use_cpu": True,
        "report_to": [],
        **options,
    }
    arguments = {
        "model": model and model(),
        "train_dataset": rows(26),
        "eval_dataset": rows(8),
        "data_collator": collator(),
        **parts(),
    }
    trainer = kind(args=transformers.TrainingArguments(str(folder), **options), **arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def hook(**hooks):
    """A callback whose hooks are called with nothing."""
    methods = {name: lambda *_, _call=call, **__: _call() and None for name, call in hooks.items()}
    return type("Hook", (transformers.TrainerCallback,), methods)()


def enter(trial, folder, pauses=True, monitor="eval_loss", make=build, **options):
    """One run, which pauses after an evaluation. Returns the trainer."""
    with trial.run() as run:
        trainer = make(folder, **options)
        if pauses:
            trainer.add_callback(hook(on_evaluate=run.pause))
        trialstore.transformers.train(run, trainer, monitor=monitor)
    return trainer


def finish(trial, folder, **options):
    """Run it until it is complete, each time with another output folder."""
    while True:
        step = trial.step
        trainer = enter(trial, folder / str(step), **options)
        if trial.status == "complete":
            return trainer
        assert (trial.status, trial.step) == ("paused", step + 1)


def outcome(trainer):
    log = [
        {key: value for key, value in row.items() if not key.endswith(("time", "second"))}
        for row in trainer.state.log_history
    ]
    return log, dict(trainer.model.state_dict()), trainer.optimizer.state_dict()
