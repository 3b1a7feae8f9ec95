"""Import, fine-tuning, generation and export, against transformers."""

import json
import logging
import re
import struct

import h5py
import numpy as np
import pytest
import torch
from hub import CONFIGS, done, load, make_tokenizer, mixed_text, refusal, save_model
from huggingface_hub import snapshot_download
from launch import BUILD, Project
from safetensors.torch import load_file, save_file

SIMULATED = BUILD / "tests/gpu/lockstep_simulated"
PROMPT = "The caf\u00e9 of 2024"


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.defaults = {"init": "base.h5", "train": "notes.jsonl"}
    lines = [json.dumps({"text": mixed_text(30, seed)}) + "\n" for seed in range(12)]
    (tmp_path / "notes.jsonl").write_text("".join(lines))
    return project


@pytest.fixture
def warnings(caplog):
    logger = logging.getLogger("transformers")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


def imported(project, name, **saving):
    folder = save_model(name, project.folder / "model", **saving)
    done(project, "import", folder, "--out", "base.h5")
    return folder


def tensors_in(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def check_greedy(project, checkpoint, folder, *flags, prompt=PROMPT, length=50):
    model, tokenizer = load(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    theirs = model.generate(
        ids,
        do_sample=False,
        max_new_tokens=length,
        output_logits=True,
        return_dict_in_generate=True,
    )
    words = ["--prompt", prompt, "--temperature", 0, "--length", length, "--logits", "logits.npy"]
    ours = done(project, "generate", checkpoint, *words, *flags)
    logits = np.load(project.folder / "logits.npy")
    np.testing.assert_allclose(logits, torch.cat(theirs.logits).numpy(), rtol=0, atol=1e-3)
    new = [i for i in theirs.sequences[0, ids.shape[1] :].tolist() if i != tokenizer.eos_token_id]
    text = prompt + tokenizer.decode(new, clean_up_tokenization_spaces=False)
    # Decoders differ in how many U+FFFD stand for a run of bad bytes.
    ours, text = (re.sub("\ufffd+", "\ufffd", each) for each in (ours, text))
    assert ours.removesuffix("\n") == text.replace("\r\n", "\n").replace("\r", "\n").removesuffix(
        "\n"
    )


def check_ten_steps(project, folder, rate, frozen=(), **flags):
    """The text is one batch, so its order does not matter."""
    model, tokenizer = load(folder)
    ids = torch.tensor([tokenizer.eos_token_id, *tokenizer(mixed_text(99)).input_ids[:58]])
    np.save(project.folder / "ids.npy", ids[1:].numpy())
    flags |= {"documents": "joined", "schedule": "constant", "clip_norm": 0}
    run = project.train(
        train="ids.npy", context=29, batch=2, steps=10, lr=rate, epsilon=1e-5, **flags
    )
    trained = [
        p for name, p in model.named_parameters() if not any(part in name for part in frozen)
    ]
    groups = [
        {"params": [p for p in trained if p.ndim == axes], "weight_decay": decay}
        for axes, decay in ((1, 0), (2, 0.01))
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate, eps=1e-5)
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            model(ids[:-1].view(2, -1)).logits.flatten(0, 1), ids[1:]
        )
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert run.losses == pytest.approx(losses, abs=1e-3) and losses[-1] < losses[0] - 0.1
    return run


def check_round_trip(project, folder):
    done(project, "export", "base.h5", "--format", "huggingface", "--out", "back")
    before, after = tensors_in(folder), tensors_in(project.folder / "back")
    assert after.keys() == {name for name in before if not name.endswith(".attn.bias")}
    for name, tensor in after.items():
        assert tensor.dtype == before[name].dtype and tensor.shape == before[name].shape
        assert torch.equal(tensor.view(torch.uint8), before[name].view(torch.uint8))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_comes_in_is_tuned_and_goes_out(project, name, warnings):
    folder = imported(project, name)
    check_greedy(project, "base.h5", folder)
    run = check_ten_steps(project, folder, 0.002)
    done(project, "export", run.folder / "best.h5", "--out", "tuned")
    warnings.clear()
    _, tokenizer = load(project.folder / "tuned")
    assert warnings.text == ""
    assert (
        tokenizer.apply_chat_template([{"role": "a", "content": "b"}], tokenize=False) == "a: b\n"
    )
    check_greedy(project, run.folder / "best.h5", project.folder / "tuned")


@pytest.mark.skipif(not SIMULATED.exists(), reason="the build has no simulated GPU")
@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma3"])
def test_the_simulated_gpu_agrees(project, name):
    folder = imported(project, name)
    project.program = SIMULATED
    check_greedy(project, "base.h5", folder, "--device", "cuda", length=6)
    check_ten_steps(project, folder, 0.002, device="cuda")


@pytest.mark.parametrize(
    ("name", "dtype", "largest"),
    [
        ("gpt2", torch.float32, "1GB"),
        ("llama", torch.bfloat16, "20KB"),
        ("qwen2", torch.float16, "1GB"),
        ("gemma3", torch.bfloat16, "1GB"),
    ],
)
def test_import_then_export_keeps_every_bit(project, name, dtype, largest):
    folder = imported(project, name, dtype=dtype, max_shard_size=largest)
    assert (folder / "model.safetensors.index.json").exists() == (largest == "20KB")
    check_round_trip(project, folder)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn, torch.float8_e5m2])
def test_rarer_float_types_keep_their_values(project, dtype):
    folder = imported(project, "llama", dtype=dtype)
    done(project, "export", "base.h5", "--out", "back")
    before, after = tensors_in(folder), tensors_in(project.folder / "back")
    assert all(torch.equal(after[name].float(), tensor.float()) for name, tensor in before.items())


def test_frozen_layers_stay_and_cost_nothing(project):
    folder = imported(project, "llama")
    frozen = ("embed_tokens", "layers.0.", "mlp")
    run = check_ten_steps(project, folder, 0.002, frozen, freeze="embedding,residual_[12],swiglu")
    with h5py.File(project.folder / "base.h5") as base:
        moved = {
            name for name, w in run.weights().items() if not np.array_equal(w, base["model"][name])
        }
    assert moved == set(run.weights(group="optimizer/mean")) and len(moved) == 6
    settings = {"context": 16, "steps": 2, "codec": "fp32", "ranks": 2}
    sent = project.train(freeze="embedding,residual", **settings).metrics[0]["bytes_sent"]
    assert sent == pytest.approx(4 * (431 * 30 + 30), rel=0.1)
    assert "matches no layer" in project.attempt(freeze="lstm").error()


def test_fine_tuning_keeps_its_bits_on_any_ranks_and_across_a_stop(project):
    imported(project, "llama")
    project.defaults |= {
        "context": 32,
        "precision": "bf16",
        "codec": "2bit",
        "shards": 2,
        "steps": 6,
    }
    whole = project.train()
    assert "--optimizer adamw, --lr 5e-5" in whole.log
    project.train(ranks=2, out="run", stop_after=3)
    assert project.train(ranks=2, out="run").digest == whole.digest
    assert "96 positions" in project.attempt(context=97).error()


LLAMA = "repeat(2){residual{rmsnorm attention(4, kv_heads=2, bias=false, rope=1000)} dropout(0.1) residual{rmsnorm swiglu(40)}} rmsnorm"
GPT = "positions residual{layernorm(bias=false) attention(2)} residual{layernorm dense(40) gelu dense(24, bias=false)} layernorm"


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        (LLAMA, {"tokenizer": "t.json"}),
        (GPT, {"tokens": "bytes"}),
        (LLAMA, {"tokens": "words"}),
        (LLAMA.replace("rope=1000", "qkv_bias=true, rope=1000"), {"tokens": "words"}),
        (LLAMA.replace("rope=1000", "rope=1000, window=3, qk_norm=1e-5"), {"tokens": "words"}),
    ],
)
def test_a_model_trained_from_nothing_goes_out(project, body, tokens, warnings):
    make_tokenizer("gpt2").save(str(project.folder / "t.json"))
    text = "one caf\u00e9  two\n\nthree one\n"
    (project.folder / "a.txt").write_text(text)
    (project.folder / "long.txt").write_text(text * 40)
    model = f"embedding(24) {body} dense(outputs, bias=false)"
    run = project.train(
        init=None, train="long.txt", model=model, context=7, steps=20, optimizer="adam", **tokens
    )
    done(project, "export", run.folder / "latest.h5", "--out", "out")
    warnings.clear()
    model, tokenizer = load(project.folder / "out")
    assert warnings.text == ""
    # Lockstep starts a text as if another had just ended.
    end = [tokenizer.eos_token_id] if "tokenizer" in tokens else []
    labels = tokenizer(text * 40).input_ids + end
    inputs = [labels[-1], *labels[:-1]]
    logits = torch.cat([model(part[None]).logits[0] for part in torch.tensor(inputs).split(7)])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).item()
    assert project.json("eval", run.folder / "latest.h5", "--data", "long.txt")[
        "loss"
    ] == pytest.approx(loss, abs=1e-4)


def test_other_models_go_out_as_safetensors_alone(project):
    model = "embedding(24) " + LLAMA + " dense(outputs)"
    run = project.train(init=None, tokens="bytes", model=model, context=7, steps=1)
    assert "no place for dense_1/bias" in refusal(
        project, "export", run.folder / "latest.h5", "--out", "out"
    )
    done(
        project,
        "export",
        run.folder / "latest.h5",
        "--format",
        "safetensors",
        "--out",
        "w.safetensors",
    )
    written = load_file(project.folder / "w.safetensors")
    assert {n.replace(".", "/"): t.tolist() for n, t in written.items()} == {
        n: w.tolist() for n, w in run.weights().items()
    }


def test_an_export_never_replaces_another_model(project):
    folder = imported(project, "gpt2")
    assert "not an export" in refusal(project, "export", "base.h5", "--out", folder)
    for dtype in ("fp32", "bf16"):
        done(project, "export", "base.h5", "--dtype", dtype, "--out", "out")
    assert {t.dtype for t in tensors_in(project.folder / "out").values()} == {torch.bfloat16}


def test_generation_stops_at_the_end_of_the_text_and_goes_on_past_the_context(project):
    folder = imported(project, "gpt2")
    words = [
        "generate",
        "base.h5",
        "--prompt",
        PROMPT,
        "--temperature",
        0,
        "--length",
        200,
        "--logits",
        "l.npy",
    ]
    done(project, *words)
    drawn = np.load(project.folder / "l.npy").argmax(1).tolist()
    assert len(drawn) == 200
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, drawn[9]]}))
    done(project, "import", folder, "--out", "base.h5")
    done(project, *words)
    assert len(np.load(project.folder / "l.npy")) == drawn.index(drawn[9]) + 1


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "model."])
def test_a_model_saved_under_a_wrapper_or_by_its_head_is_the_same(project, prefix):
    folder = imported(project, "biased")
    digest = project.json("inspect", "base.h5")["weights_digest"]
    renamed = {
        prefix + name.replace("model.embed_tokens", "lm_head"): t
        for name, t in tensors_in(folder).items()
    }
    save_file(renamed, folder / "model.safetensors")
    done(project, "import", folder, "--out", "base.h5")
    assert project.json("inspect", "base.h5")["weights_digest"] == digest


def test_generate_follows_the_models_settings(project):
    folder = save_model("llama", project.folder / "model")
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.7, "eos_token_id": 0}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    done(project, "import", folder, "--out", "base.h5")
    model, tokenizer = load(folder)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    theirs = model.generate(ids, max_new_tokens=40)[0, ids.shape[1] :].tolist()
    words = ["generate", "base.h5", "--prompt", PROMPT, "--length", 40, "--logits", "l.npy"]
    ours = done(project, *words)
    with torch.no_grad():
        logits = model(torch.tensor([ids[0].tolist() + theirs[:-1]])).logits[0, ids.shape[1] - 1 :]
    np.testing.assert_allclose(np.load(project.folder / "l.npy"), logits, atol=1e-3)
    assert done(project, *words, "--top-k", 0) != ours


def test_what_is_not_built_is_named(project):
    folder = save_model("llama", project.folder / "model")
    config, tensors = json.loads((folder / "config.json").read_text()), tensors_in(folder)

    def error():
        message = refusal(project, "import", folder, "--out", "base.h5")
        assert not list(project.folder.glob("*base.h5*"))
        return message

    for change, named in [
        ({"model_type": "mixtral"}, 'model_type is "mixtral"'),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, 'rope_scaling is "yarn"'),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**7}, "limit"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"intermediate_size": 2**24}, "gate_proj.weight has the shape"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        assert named in error()
    (folder / "config.json").write_text(json.dumps(config))
    weights = folder / "model.safetensors"
    whole = weights.read_bytes()
    for change, named in [
        ({"score.weight": torch.ones(2)}, "score.weight has no place"),
        ({"model.norm.weight": torch.ones(30, dtype=torch.int8)}, "model.norm.weight holds I8"),
        ({"model.norm.weight": torch.full([30], torch.nan)}, "not finite"),
    ]:
        save_file(tensors | change, weights)
        assert named in error()
    for contents, named in [
        (whole[:-1], "cut short"),
        (struct.pack("<Q", 2**60) + whole[8:], "claims a header"),
        (whole.replace(b'"F32"', b'"F16"', 1), "does not take"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        weights.write_bytes(contents)
        assert named in error()
    weights.rename(folder / "pytorch_model.bin")
    assert "never opens" in error()
    (folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "../a.safetensors"}}'
    )
    assert "in its folder" in error()


def test_a_real_model(project):
    try:
        patterns = ["*.json", "*.jinja", "model.safetensors"]
        folder = project.folder / snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns
        )
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")
    done(project, "import", folder, "--out", "base.h5")
    check_greedy(project, "base.h5", folder, prompt="Once upon a time")
    check_round_trip(project, folder)
