"""accelerate, datasets, peft, trl and sentence-transformers."""

from functools import partial

import torch

from ._inputs import normal, tokens
from .transformers_models import GROUPED, NO_DROPOUT, SMALL, built, fine_tuned

WORDS = ["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(3, 64))]
STEPS = {
    "max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-3, "logging_steps": 1,
    "disable_tqdm": True, "bf16": False, "report_to": [],
}  # fmt: skip


def llama():
    return built("ForCausalLM", "llama", **SMALL, **GROUPED)


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), WORDS, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def texts(*columns):
    import datasets

    numbers = tokens(len(columns), 8, 5).tolist()
    lines = [["".join(f" w{n}" for n in row) for row in column] for column in numbers]
    return datasets.Dataset.from_dict(dict(zip(columns, lines, strict=True)))


def logged(trainer, *keys):
    trainer.train()
    return {key: [x[key] for x in trainer.state.log_history if key in x] for key in keys}


def accelerated():
    """Accumulates gradients, and goes back to a saved state."""
    import accelerate

    run, model = accelerate.Accelerator(gradient_accumulation_steps=2), torch.nn.Linear(4, 2)
    loader = torch.utils.data.DataLoader(normal(32, 4), 4, shuffle=True)
    model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters()), loader)
    losses = []
    for checkpoint in run.save_state, run.load_state, run.load_state:
        checkpoint("state")
        for x in loader:
            with run.accumulate(model):
                run.backward(loss := model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            losses.append(run.gather_for_metrics(loss[None]))
    return {"losses": torch.cat(losses), **model.state_dict()}


def offloaded():
    import accelerate

    llama().save_pretrained("model")
    model = llama()
    with accelerate.init_empty_weights():
        model = type(model)(model.config)
    places = {"model": "cpu", "lm_head": "disk"}
    model = accelerate.load_checkpoint_and_dispatch(model, "model", places, offload_folder="disk")
    return {"logits": model(tokens(2, 7)).logits}


def formatted_rows():
    import datasets

    rows = datasets.Dataset.from_dict({"x": normal(8, 3), "y": range(8)}).with_format("torch")
    rows = rows.map(lambda batch: {"z": batch["x"].softmax(1)}, batched=True)
    stream = torch.utils.data.DataLoader(
        rows.to_iterable_dataset(2).with_format("torch"), 2, num_workers=2
    )
    shuffled = next(iter(torch.utils.data.DataLoader(rows, 5, shuffle=True)))
    return shuffled | {"streamed": torch.cat([batch["z"] for batch in stream])}


def adapter(kind, merges=True, **options):
    """Trains an adapter, saves it, and loads it into a fresh model."""
    import peft

    model = peft.get_peft_model(llama(), getattr(peft, kind)(task_type="CAUSAL_LM", **options))
    results = fine_tuned(model, {"input_ids": tokens(2, 7), "labels": tokens(2, 7)})
    model.save_pretrained("adapter")
    model = peft.PeftModel.from_pretrained(llama(), "adapter")
    model = model.merge_and_unload() if merges else model
    return results | {"logits": model(input_ids=tokens(2, 7)).logits}


def aligned(method, columns, rewards=(), **options):
    import trl

    llama().save_pretrained("model")
    trainer = getattr(trl, f"{method}Trainer")(
        "model", *rewards, args=getattr(trl, f"{method}Config")("out", **STEPS, **options),
        train_dataset=texts(*columns), processing_class=tokenizer(),
    )  # fmt: skip
    return logged(trainer, "loss", "grad_norm")


def sevens(completions, **_):
    return [float(text.count("7") + len(text)) for text in completions]


def sentence_training():
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    built("", "bert", **SMALL, **NO_DROPOUT).save_pretrained("model")
    tokenizer().save_pretrained("model")
    model = st.SentenceTransformer("model")
    trainer = st.SentenceTransformerTrainer(
        model, st.SentenceTransformerTrainingArguments("out", **STEPS), texts("anchor", "positive"),
        loss=losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2),
    )  # fmt: skip
    results = logged(trainer, "loss")
    model.save("tuned", create_model_card=False)
    return results | {"vectors": st.SentenceTransformer("tuned").encode(["w5 w9", "w7"])}


def sentence_search():
    import sentence_transformers as st

    lines = ["Rain fills the river.", "The stream is rising.", "He sold his shares."]
    model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    vectors = model.encode(lines, convert_to_tensor=True)
    ranker = st.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    scores = ranker.predict([("what floods?", line) for line in lines])
    return {"similarity": model.similarity(vectors, vectors), "scores": scores}


SLOW = {
    "accelerate": accelerated,
    "accelerate-offload": offloaded,
    "datasets": formatted_rows,
    "peft-lora": partial(adapter, "LoraConfig", r=4),
    "peft-dora": partial(adapter, "LoraConfig", r=4, use_dora=True, target_modules="all-linear"),
    "peft-ia3": partial(adapter, "IA3Config"),
    "peft-lokr": partial(adapter, "LoKrConfig", r=2, target_modules=["q_proj"]),
    "peft-prefix": partial(adapter, "PrefixTuningConfig", False, num_virtual_tokens=3),
    "trl-sft": partial(aligned, "SFT", ["text"]),
    "trl-dpo": partial(aligned, "DPO", ["prompt", "chosen", "rejected"]),
    "trl-grpo": partial(
        aligned, "GRPO", ["prompt"], [sevens], num_generations=2, max_completion_length=4
    ),
    "sentence-training": sentence_training,
}
HUB = {"sentence-search": sentence_search}
