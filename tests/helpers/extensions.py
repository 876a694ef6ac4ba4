"""Tiny trainers of the libraries that extend Transformers. Each is built in a folder."""

import datasets
import peft
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.helpers import hugging
from tests.helpers.training import seed

datasets.disable_progress_bars()
LETTERS = "abcdefghijklmn"
OPTIONS = {
    "max_steps": 7,
    "learning_rate": 0.01,
    "per_device_train_batch_size": 4,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "logging_steps": 2,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}


def tokenizer():
    words = {word: index for index, word in enumerate(["[PAD]", "[END]", *LETTERS])}
    inner = Tokenizer(models.WordLevel(words, "a"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="[PAD]",
        eos_token="[END]",
        model_max_length=16,
        model_input_names=["input_ids", "attention_mask"],
    )


def texts(count, *columns):
    chance = torch.Generator().manual_seed(count)

    def text():
        return "".join(f" {LETTERS[i]}" for i in torch.randint(14, (4,), generator=chance))

    return datasets.Dataset.from_dict({name: [text() for _ in range(count)] for name in columns})


def gpt(width=8):
    sizes = {"vocab_size": 16, "n_positions": 16, "n_embd": width, "n_layer": 1, "n_head": 1}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **tokens))


def saved(model, folder):
    """The path of a pretrained model, which some libraries want in place of the model."""
    model.save_pretrained(folder / "base")
    tokenizer().save_pretrained(folder / "base")
    return str(folder / "base")


def _trl(name, folder, columns, options, **parts):
    import trl

    seed(0)
    options = {**OPTIONS, "gradient_checkpointing": False, **options}
    return getattr(trl, f"{name}Trainer")(
        model=saved(gpt(), folder),
        args=getattr(trl, f"{name}Config")(str(folder), **options),
        train_dataset=texts(16, *columns),
        eval_dataset=texts(4, *columns),
        processing_class=tokenizer(),
        **parts,
    )


def sft(folder):
    return _trl("SFT", folder, ["text"], {"max_length": 8})


def dpo(folder):
    return _trl("DPO", folder, ["prompt", "chosen", "rejected"], {"max_length": 16})


def count_letters(completions, **others):
    return [float(sum(text.count(letter) for letter in "abcde")) for text in completions]


def grpo(folder):
    """It trains twice on what it generates, so a step ends between two uses of a batch."""
    options = {"num_generations": 2, "num_iterations": 2, "max_completion_length": 4, "beta": 0.1}
    return _trl("GRPO", folder, ["prompt"], options, reward_funcs=count_letters)


class Allocate(transformers.TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **others):
        model.base_model.update_and_allocate(state.global_step)


def adalora(folder):
    plan = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 3, "total_step": 9}
    config = peft.AdaLoraConfig(target_modules=["query", "value"], **plan)
    return hugging.build(
        folder,
        model=lambda: peft.get_peft_model(hugging.bert(), config),
        parts=lambda: {"callbacks": [Allocate()]},
        max_steps=9,
        eval_steps=2,
    )


def qlora(folder):
    def model():
        base = transformers.AutoModelForMaskedLM.from_pretrained(
            saved(hugging.bert(width=64), folder),
            quantization_config=transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
            ),
            device_map="cpu",
        )
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["query", "value"]))

    best = {"load_best_model_at_end": True, "save_steps": 3}
    return hugging.build(folder, model=model, max_steps=7, eval_steps=3, **best)


def sentence_encoder(folder, **options):
    """It has weights beside its encoder's, and so has its loss."""
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
        losses,
        models,
    )

    seed(0)
    encoder = models.Transformer(saved(transformers.BertModel(hugging.bert().config), folder))
    layers = [encoder, models.Pooling(8), models.Dense(8, 4)]
    model = SentenceTransformer(modules=layers, device="cpu")
    pairs = texts(18, "first", "second").add_column("label", [0, 1] * 9)
    return SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(str(folder), **{**OPTIONS, **options}),
        train_dataset={"pairs": pairs, "similar": texts(12, "anchor", "positive")},
        eval_dataset={"pairs": pairs.select(range(4))},
        loss={
            "pairs": losses.SoftmaxLoss(model, 4, 2),
            "similar": losses.MultipleNegativesRankingLoss(model),
        },
    )
