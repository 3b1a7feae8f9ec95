"""Chats, masks and LoRA, against transformers, TRL's templates and PEFT."""

import csv
import importlib.util
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pyarrow.parquet
import pytest
import torch
import transformers
from hub import CONFIGS, END, done, load, make_tokenizer, mixed_text, refusal, save_model
from launch import BUILD, LONG, Project

SIMULATED = BUILD / "tests/gpu/lockstep_simulated"
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CHAT = (
    "{% for m in messages %}{{ m.role[0] }}: {% if m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}"
    "{% endgeneration %}{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}a: {% endif %}"
)
PUBLISHED = CHAT.replace("{% generation %}", "").replace("{% endgeneration %}", "")


def random_chats(count, seed=0, pieces=4):
    chance = random.Random(seed)

    def turn(role):
        text = mixed_text(chance.randint(1, pieces), chance.randrange(10**6))
        return {"role": role, "content": "x" + text.replace(END, "") + "."}

    return [
        [turn(role) for role in ["user", "assistant"] * chance.randint(1, 2)] for _ in range(count)
    ]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.environment["LOCKSTEP_PYTHON"] = sys.executable
    project.defaults = {
        "init": "base.h5",
        "train": "chats.jsonl",
        "precision": "fp32",
        "device": "cpu",
    }
    write_lines(
        tmp_path / "chats.jsonl", ({"messages": chat} for chat in random_chats(7, pieces=2))
    )
    return project


def imported(project, name="llama", template=PUBLISHED):
    folder = save_model(name, project.folder / "model")
    (folder / "chat_template.jinja").write_text(template)
    done(project, "import", folder, "--out", "base.h5")
    return folder


def masked(tokenizer, chats, template=CHAT, **options):
    encoded = [
        tokenizer.apply_chat_template(
            chat, chat_template=template, return_assistant_tokens_mask=True, **options
        )
        for chat in chats
    ]
    return [
        (torch.tensor(each["input_ids"]), torch.tensor(each["assistant_masks"]).bool())
        for each in encoded
    ]


def loss_of(model, examples):
    """The mean over all counted tokens, and their number."""
    losses = [
        torch.nn.functional.cross_entropy(
            model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
        )[counts[1:]]
        for ids, counts in examples
    ]
    return torch.cat(losses).mean(), sum(map(len, losses))


def check_score(project, data, model, examples, *flags, checkpoint="base.h5"):
    ours = project.json("eval", checkpoint, "--data", data, *flags)
    loss, count = loss_of(model, examples)
    assert (ours["samples"], ours["loss"]) == (count, pytest.approx(loss.item(), abs=1e-4))


def check_ten_steps(run, model, examples, rate):
    """With the defaults of fine-tuning. All examples are one batch."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim == axes], "weight_decay": 0.01 * (axes - 1)}
        for axes in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate, eps=1e-5)
    losses = []
    for step in range(10):
        for group in optimizer.param_groups:
            group["lr"] = rate * min(1, (10 - step) / 9)
        optimizer.zero_grad()
        loss = loss_of(model, examples)[0]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        losses.append(loss.item())
    assert run.losses == pytest.approx(losses, abs=1e-3) and losses[-1] < losses[0] - 0.05


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma3"])
def test_full_fine_tuning_counts_the_answers_whatever_the_ranks(project, name):
    model, tokenizer = load(imported(project, name))
    run = project.train(2, steps=10, lr=0.002, epsilon=1e-5, codec="fp32", micro_batch=1)
    check_ten_steps(run, model, masked(tokenizer, random_chats(7, pieces=2)), 0.002)


@pytest.mark.parametrize(
    ("name", "flags"),
    [(name, {}) for name in CONFIGS if LONG or name in ("gpt2", "qwen3", "gemma3")]
    + [("biased", {"lora_layers": "q_proj,v,residual_2", "recompute": "all"})]
    + [("llama", {"device": "cuda"})] * SIMULATED.exists(),
)
def test_lora_trains_as_in_peft_and_goes_out_and_comes_in(project, name, flags):
    folder = imported(project, name)
    examples = masked(load(folder)[1], random_chats(7, pieces=2))
    if "device" in flags:
        project.program = SIMULATED
    project.defaults |= flags | {"lora": 3, "steps": 10, "lr": 0.005, "epsilon": 1e-5}
    project.train(stop_after=0, out="run")
    done(project, "export", "run/latest.h5", "--format", "peft", "--out", "adapter")
    model = peft.PeftModel.from_pretrained(
        load(folder)[0], project.folder / "adapter", is_trainable=True
    )
    run = project.train(out="run")
    assert f"training {model.get_nb_trainable_parameters()[0]:,} of" in run.log
    check_ten_steps(run, model, examples, 0.005)
    check_score(project, "chats.jsonl", model, examples, checkpoint="run/best.h5")
    done(project, "export", "run/best.h5", "--format", "peft", "--base", folder, "--out", "adapter")
    done(project, "export", "run/best.h5", "--out", "merged")
    done(project, "import", "adapter", "--base", folder, "--out", "again.h5")
    for other in (
        peft.AutoPeftModelForCausalLM.from_pretrained(project.folder / "adapter"),
        load(project.folder / "merged")[0],
    ):
        check_score(project, "chats.jsonl", other, examples, checkpoint="again.h5")
        assert loss_of(other, examples)[0].item() == pytest.approx(
            loss_of(model, examples)[0].item(), abs=1e-3
        )


def test_lora_keeps_its_bits_saves_its_base_once_and_goes_on_in_a_second_stage(project):
    imported(project)
    project.defaults |= {
        "lora": 2,
        "steps": 6,
        "batch": 3,
        "shards": 2,
        "precision": "bf16",
        "valid_split": 0.3,
    }
    project.defaults |= {"checkpoint_every": 2, "part_size": 1}
    whole = project.train()
    assert "before the first step: valid loss" in whole.log and "--lr 2e-4" in whole.log
    assert len(list(whole.folder.glob("parts/frozen*"))) == 1
    project.train(2, out="run", stop_after=3)
    assert project.train(out="run", recompute="all").digest == whole.digest
    project.train(init="run/latest.h5", lora=3, steps=1, out="other")
    assert "published model" in refusal(
        project, "export", "other/latest.h5", "--format", "peft", "--out", "a"
    )
    for lora in (None, 0):
        second = project.train(2, init="run/latest.h5", lora=lora, precision="fp32", lr=0, steps=1)
        assert ("is merged" in second.log, "LoRA of rank 2" in second.log) == (
            lora == 0,
            lora is None,
        )
        assert second.summary["valid"]["loss"] == pytest.approx(
            whole.summary["valid"]["loss"], abs=0.03
        )


def test_every_layout_and_file_format_gives_the_same_examples(project):
    model, tokenizer = load(imported(project))
    pairs = [(chat[0]["content"], chat[1]["content"]) for chat in random_chats(5)]
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    ]
    layouts = [
        [{"messages": chat} for chat in chats],
        [
            {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
            for q, a in pairs
        ],
        [{"prompt": chat[:1], "completion": chat[1:]} for chat in chats],
        [{"instruction": q, "input": "", "output": a, "text": "unused"} for q, a in pairs],
    ]
    for rows in layouts:
        write_lines(project.folder / "a.jsonl", rows)
        check_score(project, "a.jsonl", model, masked(tokenizer, chats))
    (project.folder / "a.json").write_text(json.dumps(layouts[1], indent=1), encoding="utf-8-sig")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(layouts[0]), project.folder / "a.parquet")
    with (project.folder / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("instruction", "output"), *pairs])
    for name in ("a.json", "a.parquet", "a.csv"):
        check_score(project, name, model, masked(tokenizer, chats))
    everything = [(ids, torch.ones_like(counts)) for ids, counts in masked(tokenizer, chats)]
    check_score(project, "a.csv", model, everything, "--loss-on", "all")


def test_plain_prompts_and_documents_are_scored_as_in_transformers(project):
    model, tokenizer = load(imported(project))
    texts = [f"of {number} and{END} it's" for number in range(4)]
    write_lines(
        project.folder / "a.jsonl", ({"prompt": text, "completion": " the end"} for text in texts)
    )
    write_lines(project.folder / "b.jsonl", ({"text": text + " the end"} for text in texts))
    whole = [torch.tensor(tokenizer(text + " the end" + END).input_ids) for text in texts]
    answers = [
        torch.arange(len(ids)) >= len(tokenizer(text).input_ids)
        for ids, text in zip(whole, texts, strict=True)
    ]
    check_score(project, "a.jsonl", model, list(zip(whole, answers, strict=True)))
    check_score(project, "b.jsonl", model, [(ids, ids >= 0) for ids in whole])


FAMILIES = [
    "smollm2",
    "llama3",
    "llama3_1",
    "llama3_2",
    "qwen2_5",
    "qwen3",
    "qwen3_instruct_2507",
    "gemma3",
    "mistral",
]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "f", "description": "\u00e9", "parameters": {"z": 1, "a": 2.5}},
    }
]


def test_trls_templates_give_its_tokens_and_masks(project):
    folder = project.folder / "model"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=make_tokenizer("llama"), eos_token=END, bos_token="<s>"
    )
    marks = [
        "<|im_start|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<start_of_turn>",
        "<end_of_turn>",
        "[INST]",
        "[/INST]",
    ]
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=431,
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    chats = random_chats(4)
    chats[0].insert(0, {"role": "system", "content": "Be brief."})
    options = {"date_string": "1 May 2025"}
    rows = [{"messages": chat, "tools": TOOLS, "chat_template_kwargs": options} for chat in chats]
    write_lines(project.folder / "a.jsonl", rows)
    for name in FAMILIES:
        template = (TEMPLATES / f"{name}_training.jinja").read_text()
        theirs = masked(tokenizer, chats, template, tools=TOOLS, **options)
        # Qwen3's own template rewrites earlier turns, and TRL's does not.
        for ours in [template] + [(TEMPLATES / f"{name}.jinja").read_text()] * (name != "qwen3"):
            (folder / "chat_template.jinja").write_text(ours)
            done(project, "import", folder, "--out", "base.h5")
            check_score(project, "a.jsonl", model, theirs)
    (folder / "chat_template.jinja").write_text((TEMPLATES / "qwen3.jinja").read_text())
    done(project, "import", folder, "--out", "base.h5")
    turns = zip(
        ["user", "assistant"] * 2, ["one", "<think>hm</think>two", "three", "four"], strict=True
    )
    write_lines(
        project.folder / "chats.jsonl",
        [{"messages": [{"role": r, "content": c} for r, c in turns]}],
    )
    shown = done(project, *project.train_words(dry_run=True))
    assert (
        "assistant\n[[two<|im_end|>\n]]" in shown
        and "assistant\n[[<think>\n\n</think>\n\nfour<|im_end|>\n]]" in shown
    )


def test_bad_examples_and_templates_are_named(project):
    folder = imported(project)
    question = {"role": "user", "content": "a"}
    chat = {"messages": [question, {"role": "assistant", "content": "b"}]}
    for row, named in [
        ({"messages": [question]}, "line 2 has no answer"),
        (
            {"messages": [question, {"role": "assistant"}]},
            "line 2: a turn of assistant has no content",
        ),
        ({"prompt": "a", "completion": None}, "the completion is missing"),
        (
            {"messages": [question, {"role": "assistant", "tool_calls": TOOLS}]},
            "template leaves out",
        ),
        (
            {"messages": [question, {"role": "assistant", "content": "b", "weight": 0}]},
            "has a weight",
        ),
        ({"prompt": str([question]), "completion": "b"}, "Python's spelling"),
        ({"prompt": "a", "completion": "b", "label": False}, "a bad one"),
        ({"question": "a"}, "Its fields are question"),
        ({"prompt": "7 " * 200, "completion": "b"}, "example 2 of a.jsonl needs a context"),
    ]:
        write_lines(project.folder / "a.jsonl", [chat, row])
        assert named in project.attempt(train="a.jsonl").error()
    assert "Raise --context" in project.attempt(context=4).error()
    assert "never see each other" in project.attempt(documents="joined").error()
    assert "matches no projection" in project.attempt(lora=2, lora_layers="c_attn").error()
    assert "among the files of both" in project.attempt(train="*.jsonl", valid="a.jsonl").error()
    assert "has no adapter" in refusal(
        project, "export", "base.h5", "--format", "peft", "--out", "out"
    )
    endless = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    templates = [
        ("{{ messages.__class__.__base__ }}", "unsafe"),
        ("{{ raise_exception('No') }}", "says: No"),
    ]
    for template, named in templates + [(endless, "limit of 10 seconds")] * LONG:
        (folder / "chat_template.jinja").write_text(template)
        done(project, "import", folder, "--out", "base.h5")
        assert named in project.attempt().error()
    project.environment["LOCKSTEP_PYTHON"] = "false"
    assert "Jinja2" in project.attempt().error()


def test_a_range_of_layers_is_frozen_and_named(project):
    np.save(project.folder / "ids.npy", np.arange(50) % 7)
    model = "embedding(4) repeat(17){residual{dense(4)}} dense(outputs)"
    words = project.train_words(
        init=None, train="ids.npy", model=model, freeze="residual_[2-16]", dry_run=True
    )
    assert "training 103 of 403 parameters; frozen: residual_[2-16]" in done(project, *words)


def test_a_tuned_model_answers_each_turn_and_stops(project):
    imported(project, "biased")
    turns = [("user", "one"), ("assistant", "two"), ("user", "and"), ("assistant", "three")]
    chats = [turns, [("user", "and"), ("assistant", "what")]]
    write_lines(
        project.folder / "chats.jsonl",
        ({"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats),
    )
    run = project.train(steps=150, lr=0.02)
    for asked, answers in (("one\n\nand\n", "two\nthree\n"), ("and", "what\n")):
        words = [project.program, "chat", run.folder / "best.h5"]
        said = subprocess.run(
            words, input=asked, env=project.environment, capture_output=True, text=True, check=True
        )
        assert said.stdout == answers


@pytest.mark.skipif(not SIMULATED.exists(), reason="the build has no simulated GPU")
def test_qwen3_8b_with_lora_fits_a_gpu_of_24_gb_by_count(project):
    project.program = SIMULATED
    project.environment |= {"SIMULATED_COUNT_ONLY": "1", "SIMULATED_MEMORY": "22000"}
    np.save(project.folder / "ids.npy", np.zeros(2048 * 16, np.uint16))
    attention = "attention(32, kv_heads=8, bias=false, rope=1000000, qk_norm=1e-6)"
    blocks = f"repeat(36){{residual{{rmsnorm {attention}}} residual{{rmsnorm swiglu(12288)}}}}"
    project.defaults = {"model": f"embedding(4096) {blocks} rmsnorm dense(outputs, bias=false)"}
    project.defaults |= {
        "train": "ids.npy",
        "vocab_size": 151936,
        "context": 2048,
        "device": "cuda",
    }
    figures = project.json(
        *project.train_words(precision="bf16", lora=16, batch=8, micro_batch=1, dry_run=True)
    )
    print(figures["memory"], figures["recomputed_blocks"])
    assert figures["fits"]
    assert figures["parameters"] - figures["trained_parameters"] == 8_190_735_360
