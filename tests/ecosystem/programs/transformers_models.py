"""transformers: its families of models, `generate` and `Trainer`."""

import tempfile
from functools import partial

import torch

from ._inputs import filled, normal, tokens, with_gradients

SMALL = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
TWO_STACKS = {
    "vocab_size": 64, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2,
    "encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "decoder_start_token_id": 1,
}  # fmt: skip


def built(task, kind, **config):
    """A small model, after a round trip through a checkpoint."""
    import transformers

    auto = getattr(transformers, f"AutoModel{task}")
    model = filled(auto.from_config(transformers.AutoConfig.for_model(kind, **config)))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return auto.from_pretrained(folder)


def padded_text():
    mask = torch.tensor([[1] * 7, [0] * 2 + [1] * 5])
    return {"input_ids": tokens(2, 7) * mask, "attention_mask": mask}


def generated(model, inputs, **searches):
    generate = partial(model.generate, **inputs, max_new_tokens=5)
    return {name: generate(**options) for name, options in searches.items()}


def decoder(kind, searches=(), **config):
    model, text = built("ForCausalLM", kind, **SMALL | config), padded_text()
    logits = model(**text).logits * text["attention_mask"][..., None]
    return with_gradients(model, logits) | generated(model, text, greedy={}, **dict(searches))


def encoder(kind, **config):
    model = built("", kind, **SMALL | config)
    return with_gradients(model, model(**padded_text()).last_hidden_state)


def translator(kind, **config):
    model, text = built("ForSeq2SeqLM", kind, **config), padded_text()
    results = with_gradients(model, model(**text, labels=tokens(2, 4)).logits)
    return results | generated(model, text, greedy={}, beams={"num_beams": 2})


def perceiver(kind, shape=(2, 3, 32, 32), **config):
    model = built("", kind, **config)
    return with_gradients(model, model(normal(*shape)).last_hidden_state)


def whisper():
    config = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}
    model = built("ForSpeechSeq2Seq", "whisper", **TWO_STACKS, **config)
    sound = {"input_features": normal(2, 8, 20)}
    results = with_gradients(model, model(**sound, labels=tokens(2, 4)).logits)
    return results | generated(model, sound, greedy={})


def fine_tuned(model, batch):
    import transformers

    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 4)
    for _ in range(3):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return {"losses": torch.stack(losses)}


def bert_fine_tuning():
    model = built("ForSequenceClassification", "bert", **SMALL, **NO_DROPOUT).train()
    model.activation_checkpointing_enable()
    return fine_tuned(model, padded_text() | {"labels": torch.tensor([0, 1])})


def trainer():
    """Trains, resumes from the checkpoint halfway, and predicts. A step sees every row."""
    import transformers

    model = built("ForSequenceClassification", "bert", **SMALL, **NO_DROPOUT)
    rows = [{"input_ids": row, "labels": n % 2} for n, row in enumerate(tokens(4, 7))]
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder, max_steps=4, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            learning_rate=1e-3, logging_steps=1, save_steps=2, disable_tqdm=True,
        )  # fmt: skip
        for checkpoint in None, f"{folder}/checkpoint-2":
            run = transformers.Trainer(model, options, train_dataset=rows)
            run.train(checkpoint)
        logits = run.predict(rows).predictions
    losses = [entry["loss"] for entry in run.state.log_history if "loss" in entry]
    return {"losses": torch.tensor(losses), "logits": torch.from_numpy(logits)}


def clip():
    towers = {"text_config": SMALL, "vision_config": PATCHES}
    model = built("", "clip", **towers, projection_dim=8)
    outputs = model(input_ids=tokens(2, 7), pixel_values=normal(2, 3, 32, 32))
    return with_gradients(model, outputs.logits_per_image)


def pretrained(task, name, *texts):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = getattr(transformers, f"AutoModel{task}").from_pretrained(name)
    return model, dict(tokenizer(list(texts), padding=len(texts) > 1, return_tensors="pt"))


def distilgpt2():
    model, text = pretrained("ForCausalLM", "distilbert/distilgpt2", "A small stream is called a")
    results = {"tokens": model.generate(**text, max_new_tokens=20, do_sample=False)}
    return results | fine_tuned(model, text | {"labels": text["input_ids"]})


def bert_pretrained():
    model, text = pretrained("", "google-bert/bert-base-uncased", "Water runs downhill.", "Yes.")
    with torch.no_grad():
        return dict(model(**text))


SEARCHES = {
    "beams": {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
    "static": {"cache_implementation": "static"},
    "sampled": {"do_sample": True, "top_k": 1, "top_p": 0.9, "temperature": 0.7},
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
PATCHES = SMALL | {"image_size": 32, "patch_size": 8}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}

QUICK = {
    "llama": partial(decoder, "llama", SEARCHES, **GROUPED),
    "bert-fine-tuning": bert_fine_tuning,
}
SLOW = {
    "trainer": trainer,
    "gpt2": partial(decoder, "gpt2", SEARCHES),
    "qwen3": partial(decoder, "qwen3", **GROUPED),
    "gemma2": partial(decoder, "gemma2", **GROUPED, sliding_window=4),
    "mixtral": partial(decoder, "mixtral", **GROUPED, num_local_experts=4),
    "mamba": partial(decoder, "mamba"),
    "falcon": partial(decoder, "falcon", alibi=True),
    "gpt-oss": partial(decoder, "gpt_oss", **GROUPED, num_local_experts=4),
    "longformer": partial(encoder, "longformer", attention_window=4),
    "modernbert": partial(encoder, "modernbert", cls_token_id=1, sep_token_id=2),
    "clip": clip,
    "roberta": partial(encoder, "roberta"),
    "deberta": partial(encoder, "deberta-v2"),
    "t5": partial(translator, "t5", **T5, decoder_start_token_id=0),
    "bart": partial(translator, "bart", **TWO_STACKS),
    "whisper": whisper,
    "vit": partial(perceiver, "vit", **PATCHES),
    "dinov2": partial(perceiver, "dinov2", **PATCHES | {"image_size": 48}),
    "wav2vec2": partial(perceiver, "wav2vec2", (2, 1600), **SMALL, conv_dim=[8] * 7),
}
HUB = {"distilgpt2": distilgpt2, "bert": bert_pretrained}
