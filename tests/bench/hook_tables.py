"""Runs hook.py on two ranks, and gives the rows of its tables."""

import json
import sys

import measure

NAMES = {
    "none": "No exchange",
    "default": "DDP default",
    "fp16": "DDP fp16 hook",
    "powersgd": "DDP PowerSGD, rank 4",
    "2bit": "Lockstep `2bit`",
    "1bit": "Lockstep `1bit`",
}


def run(rate: str | None, *words: str) -> dict[str, list[float]]:
    address = f"tcp://{'10.77.0.1' if rate else '127.0.0.1'}:29517"
    package = f"PYTHONPATH={measure.PROGRAM.removesuffix('lockstep')}python"
    script = str(measure.ROOT / "tests/bench/hook.py")
    with measure.hosts(rate) as hosts:
        printed = hosts.run("env", package, sys.executable, script, *words, "--address", address)
    return json.loads(printed[printed.index("{") :])


def speed_rows() -> list[list[str]]:
    models = [
        run("1gbit", "speed", "resnet", *NAMES, "--batch=8", "--steps=30"),
        run("1gbit", "speed", "gpt", *NAMES, "--batch=1", "--steps=30", "--width=384"),
    ]
    return [
        [title, *(f"{each[hook][0]:.0f}" for each in models)]
        + [f"{each[hook][1] / 1e6:.2f}" for each in models]
        for hook, title in NAMES.items()
    ]


def quality_rows() -> list[list[str]]:
    hooks = ["default", "powersgd"]
    models = [
        run(None, "quality", "resnet", *hooks, "1bit", "--batch=16", "--steps=200"),
        run(
            None, "quality", "gpt", *hooks, "2bit", "1bit", "--batch=8", "--steps=400", "--width=64"
        ),
    ]
    return [
        [
            NAMES[hook],
            *(
                ", ".join(f"{loss:.3f}" for loss in each.get(hook, [])) or "not run"
                for each in models
            ),
        ]
        for hook in models[1]
    ]
