"""Ordinary PyTorch programs on other people's libraries. Each returns what is to be compared.

`python programs.py FOLDER NAME...` writes `NAME.npz` for each, or `NAME.txt` with its traceback.
"""

import importlib
import sys
import tempfile
import traceback
import zlib
from functools import partial
from operator import attrgetter
from pathlib import Path
from unittest import mock

import numpy as np
import torch


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32))


def tokens(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(3, 60, shape))


def filled(model):
    """The model with the same weights in either framework, and with no dropout."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = normal(*parameter.shape, seed=zlib.crc32(name.encode()))
            if parameter.ndim > 1:
                parameter.copy_(values / parameter[0].numel() ** 0.5)
            else:
                parameter.copy_(values / 10 + name.endswith("weight"))
    return model.eval()


def with_gradients(model, output):
    (output * normal(*output.shape, seed=1)).sum().backward()
    gradients = [p.grad.flatten()[:64] for p in model.parameters() if p.grad is not None]
    return {"output": output, "gradients": torch.cat(gradients)}


def timm_model(name, size=64, **options):
    import timm

    model = filled(timm.create_model(name, num_classes=10, **options))
    return with_gradients(model, model(normal(2, 3, size, size)))


def timm_pretrained():
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    with torch.inference_mode():
        return {"logits": model(normal(1, 3, 224, 224))}


def timm_training(optimizer):
    import timm.loss
    import timm.optim
    import timm.utils

    model = filled(timm.create_model("test_resnet", num_classes=10)).train()
    average = timm.utils.ModelEmaV3(model, decay=0.5)
    steps = timm.optim.create_optimizer_v2(model, optimizer, lr=1e-3, weight_decay=0.01)
    criterion, losses = timm.loss.LabelSmoothingCrossEntropy(), []
    for _ in range(3):
        losses.append(criterion(model(normal(4, 3, 64, 64)), tokens(4) % 10))
        steps.zero_grad()
        losses[-1].backward()
        steps.step()
        average.update(model)
    return {"losses": torch.stack(losses), "average": average.module.fc.bias}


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


def einops_patterns():
    import einops
    from einops.layers.torch import EinMix, Rearrange

    x = normal(2, 4, 6, 6)
    mix = EinMix("b n c -> b n d", weight_shape="c d", bias_shape="d", c=16, d=3)
    model = filled(
        torch.nn.Sequential(Rearrange("b c (h p) (w q) -> b (h w) (c p q)", p=2, q=2), mix)
    )
    return with_gradients(model, model(x)) | {
        "reduce": einops.reduce(x, "b c (h 2) w -> b h", "max"),
        "repeat": einops.repeat(x, "b c h w -> b (c 2) h w"),
        "einsum": einops.einsum(x, x, "b c h w, b d h w -> c d"),
        "pack": einops.pack([x, x[:, 0]], "b * w")[0],
    }


def safetensors_files():
    from safetensors import safe_open
    from safetensors.torch import load, load_file, load_model, save, save_file, save_model

    names = "float64", "float32", "float16", "bfloat16", "int64", "uint8", "bool"
    tensors = {name: (normal(3, 4).abs() * 9).to(getattr(torch, name)) for name in names}
    tied = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    tied[1].weight = tied[0].weight
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, path := f"{folder}/tensors.safetensors")
        with safe_open(path, "pt") as file:
            results = load_file(path) | {"slice": file.get_slice("float32")[1:, :2]}
        results["bytes"] = torch.tensor(list(Path(path).read_bytes()))
        save_model(filled(tied), path := f"{folder}/tied.safetensors")
        torch.nn.init.zeros_(tied[0].weight)
        load_model(tied, path)
    return results | {"tied": tied[1].weight, "memory": load(save(tensors))["bfloat16"]}


SEARCHES = {
    "beams": {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
    "static": {"cache_implementation": "static"},
    "sampled": {"do_sample": True, "top_k": 1, "top_p": 0.9, "temperature": 0.7},
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
PATCHES = SMALL | {"image_size": 32, "patch_size": 8}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}

QUICK = {
    "einops": einops_patterns,
    "safetensors": safetensors_files,
    "timm-vit": partial(timm_model, "test_vit", img_size=64),
    "timm-efficientnet": partial(timm_model, "test_efficientnet"),
    "llama": partial(decoder, "llama", SEARCHES, **GROUPED),
    "bert-fine-tuning": bert_fine_tuning,
}
SLOW = {
    "timm-swin": partial(
        timm_model, "swin_tiny_patch4_window7_224", 112, img_size=112, embed_dim=24
    ),
    "timm-convnext": partial(timm_model, "convnext_atto"),
    "timm-mobilenet": partial(timm_model, "mobilenetv3_small_050"),
    "timm-regnet": partial(timm_model, "regnety_002"),
    "timm-levit": partial(timm_model, "levit_128s", img_size=64),
    "timm-xcit": partial(timm_model, "xcit_nano_12_p16_224", depth=1),
    "timm-nfnet": partial(timm_model, "test_nfnet"),
    **{
        f"timm-{name}": partial(timm_training, name) for name in ("adamw", "lamb", "lion", "nadamw")
    },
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
HUB = {"timm-resnet50": timm_pretrained, "distilgpt2": distilgpt2, "bert": bert_pretrained}


def as_array(tensor):
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def import_timm_without_torchvision():
    """No torchvision loads beside PyTorch's CPU build. timm imports it, but not for models."""
    vision = mock.MagicMock()
    vision.ops.misc.FrozenBatchNorm2d = vision.transforms.ToTensor = type("Unused", (), {})
    paths = "datasets", "ops.misc", "transforms", "transforms.functional"
    modules = {f"torchvision.{path}": attrgetter(path)(vision) for path in paths}
    sys.modules.update(modules := modules | {"torchvision": vision})
    importlib.import_module("timm")
    for name in modules:
        del sys.modules[name]


def main(folder, *names):
    if torch.__name__ == "torch" and any(name.startswith("timm") for name in names):
        import_timm_without_torchvision()
    for name in names:
        try:
            results = (QUICK | SLOW | HUB)[name]()
            np.savez(Path(folder, name), **{key: as_array(x) for key, x in results.items()})
        except Exception:
            Path(folder, f"{name}.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
