"""Tiny Hugging Face models and tokenizers, made on the spot."""

import json

import numpy as np
import torch
import transformers
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    processors,
    trainers,
)
from tokenizers import pre_tokenizers as pre

END = "<|endoftext|>"
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [
    *[
        "the",
        "of",
        "and",
        "to",
        "in",
        "it's",
        "we'll",
        "DON'T",
        "I'd",
        "lockstep",
        "gradient",
        "reproducible",
        "The",
        "'S",
        "'ſ",
    ],
    *[
        "caf\u00e9",
        "cafe\u0301",
        "A\u030angstro\u0308m",
        "stra\u00dfe",
        "\ufb01n",
        "\u0439\u043e\u0434",
    ],
    *[
        "\u65e5\u672c\u8a9e",
        "\u4e2d\u6587\u3002",
        "\ud55c\uad6d\uc5b4",
        "\u1112\u1161\u11ab",
        "\u0939\u093f\u0902\u0926\u0940",
    ],
    *["\U0001f642", "\U0001f469\u200d\U0001f4bb", "\U0001f1e9\U0001f1ea", "\u2764\ufe0f"],
    *["1", "2024", "3.14159", "1234567", "\u00bd", "\u0663\u0664", "\u2167", "x86_64"],
    *[
        "def f(x):",
        "->",
        "!=",
        "{}",
        "();",
        "#include <a.h>",
        "\\",
        '"',
        "...",
        "<|",
        END,
        "<mask>",
        "[A]",
        "[A]B",
    ],
]
SPACES = [" "] * 12 + ["", "", "\n", "\n\n", "  ", "\t", "\n    ", " \n", "\x0b", "\x0c", "\x1c"]
SPACES += ["\x85", "\u00a0", "\u180e", "\u2003", "\u200b", "\u2028", "\u3000", "\ufeff"]


def mixed_text(pieces, seed=0):
    """Prose, code, accents, CJK, emoji and odd white space."""
    random = np.random.default_rng(seed)
    words, gaps = (
        random.integers(len(PIECES), size=pieces),
        random.integers(len(SPACES), size=pieces),
    )
    return "".join(PIECES[word] + SPACES[gap] for word, gap in zip(words, gaps, strict=True))


def sentencepiece_like(kind, size):
    """It learns from another text, so that some characters fall back to their bytes."""
    own = Tokenizer(models.BPE())
    own.pre_tokenizer = pre.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END, "<s>", "<unk>"], show_progress=False
    )
    own.train_from_iterator([mixed_text(60, seed=1)], trainer)
    learnt = json.loads(own.to_str())["model"]
    vocabulary = learnt["vocab"]
    if kind != "unknown":
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    merges = [tuple(pair) for pair in learnt["merges"]]
    own = Tokenizer(
        models.BPE(
            vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=kind != "unknown"
        )
    )
    own.add_special_tokens([END, "<s>", "<unk>"])
    spaces = normalizers.Replace(" ", "\u2581")
    if kind == "llama2":
        own.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), spaces])
    elif kind == "gemma":
        own.normalizer, own.pre_tokenizer = spaces, pre.Split(" ", "merged_with_previous")
    else:
        own.pre_tokenizer = pre.Metaspace(
            prepend_scheme="first" if kind == "metaspace" else "always", split=kind == "unknown"
        )
    own.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return own


def make_tokenizer(kind, size=420):
    if kind in ("llama2", "metaspace", "gemma", "unknown"):
        return sentencepiece_like(kind, size)
    own = Tokenizer(models.BPE(ignore_merges=kind == "llama"))
    bare = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    words = LLAMA_3_WORDS.replace("{1,3}", "") if kind == "qwen2" else LLAMA_3_WORDS
    own.pre_tokenizer = {
        "gpt2": pre.ByteLevel(add_prefix_space=False),
        "spaced": pre.Sequence([pre.Digits(), pre.ByteLevel(add_prefix_space=True)]),
        "smollm": pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)]),
    }.get(kind, pre.Sequence([pre.Split(Regex(words), "isolated"), bare]))
    own.decoder = decoders.ByteLevel()
    if kind == "qwen2":
        own.normalizer = normalizers.NFC()
    # SmolLM2 lacks the bytes that its text did not have.
    alphabet = [] if kind == "smollm" else pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END, "<s>"], initial_alphabet=alphabet, show_progress=False
    )
    own.train_from_iterator([mixed_text(3000, seed=1).replace("\x1c", "")], trainer)
    if kind == "spaced":
        own.add_tokens([AddedToken("<mask>", lstrip=True, rstrip=True), "[A]", "[A]B"])
    if kind == "llama":
        own.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return own


LLAMA = {
    "hidden_size": 30,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "max_position_embeddings": 96,
}
LLAMA_3_SCALING = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
CONFIGS = {
    "gpt2": (
        "gpt2",
        {"n_embd": 21, "n_head": 3, "n_layer": 2, "n_inner": 35, "n_positions": 96} | NO_DROPOUT,
    ),
    "llama": (
        "llama",
        LLAMA
        | {
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "head_dim": 14,
            "rope_parameters": LLAMA_3_SCALING,
        },
    ),
    "biased": (
        "llama",
        LLAMA
        | {
            "num_attention_heads": 3,
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    "qwen2": ("qwen2", LLAMA | {"num_attention_heads": 5, "num_key_value_heads": 1}),
    "qwen3": (
        "qwen3",
        LLAMA
        | HEADS
        | {"head_dim": 16, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "mistral": ("mistral", LLAMA | HEADS | {"sliding_window": 7}),
    "smollm3": ("smollm3", LLAMA | HEADS | {"no_rope_layer_interval": 2, "pad_token_id": None}),
    "gemma3": (
        "gemma3_text",
        LLAMA
        | HEADS
        | {
            "head_dim": 8,
            "query_pre_attn_scalar": 11,
            "sliding_window": 6,
            "sliding_window_pattern": 2,
            "pad_token_id": None,
            "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        },
    ),
}


def save_model(name, folder, dtype=torch.float32, **saving):
    """Its weights are large enough that every one of them shows in the logits."""
    family, settings = CONFIGS[name]
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=431, bos_token_id=0, eos_token_id=0, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.25 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **saving)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=make_tokenizer("qwen2" if family == "qwen3" else family), eos_token=END
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


def load(folder):
    """Fails if transformers finds anything amiss."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def done(project, *words, ranks=1):
    result = project.call(*words, ranks=ranks)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(project, *words):
    result = project.call(*words)
    assert result.returncode == 2 and result.stderr.count("lockstep: error:") == 1, result.stderr
    return result.stderr
