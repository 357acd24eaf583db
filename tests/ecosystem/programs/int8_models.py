"""transformers' models in int8. PyTorch has no `quantize`, so its side keeps the float model.

Each measure is clipped at its bound, and so agrees only if rillflow's is within it.
"""

import io
import re
from functools import partial
from pydoc_data.topics import topics

import torch

from ._inputs import tokens
from .transformers_models import built

TEXT = re.sub(r"\s+", " ", topics["types"])


def quantized(model):
    if torch.__name__ == "torch":
        return model
    small = torch.quantize(model)
    assert not any(type(x).__name__ in ("Linear", "Conv1D") for x in small.modules())
    return small


@torch.no_grad()
def generation(task, kind, **config):
    model, ids = built(task, kind, vocab_size=61, **config).eval(), tokens(2, 6)
    small, again = quantized(model), quantized(built(task, kind, vocab_size=61, **config).eval())
    torch.save(small.state_dict(), file := io.BytesIO())
    again.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    text = small.generate(ids, **options)
    logits, expected = (x(ids, labels=ids).logits for x in (small, model))
    error = ((logits - expected).norm() / expected.norm()).clamp(min=0.05)
    return {"error": error, "reloaded": again.generate(ids, **options) == text}


def pretrained(task, name):
    import transformers

    model = getattr(transformers, f"AutoModel{task}").from_pretrained(name)
    return transformers.AutoTokenizer.from_pretrained(name), model


@torch.no_grad()
def perplexity():
    tokenizer, model = pretrained("ForCausalLM", "distilbert/distilgpt2")
    ids = tokenizer(TEXT[:3000], return_tensors="pt").input_ids
    before, after = (x(ids, labels=ids).loss.exp() for x in (model, quantized(model)))
    return {"perplexity": before, "ratio": (after / before).clamp(min=1.02)}


@torch.no_grad()
def sentence_embeddings():
    tokenizer, model = pretrained("", "sentence-transformers/all-MiniLM-L6-v2")
    batch = tokenizer(TEXT.split(". ")[:32], padding=True, return_tensors="pt")
    states = (x(**batch).last_hidden_state for x in (model, quantized(model)))
    before, after = ((x * batch.attention_mask[..., None]).sum(1) for x in states)
    return {"cosines": torch.cosine_similarity(before, after).clamp(max=0.99)}


SLOW = {
    "gpt2": partial(generation, "ForCausalLM", "gpt2", n_embd=72, n_layer=1, n_head=2),
    "llama": partial(
        generation, "ForCausalLM", "llama", hidden_size=72, intermediate_size=80,
        num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True,
    ),
    "t5": partial(
        generation, "ForSeq2SeqLM", "t5", d_model=72, d_kv=8, d_ff=80, num_layers=1, num_heads=2,
        decoder_start_token_id=0,
    ),
}  # fmt: skip
HUB = {"distilgpt2": perplexity, "minilm": sentence_embeddings}
