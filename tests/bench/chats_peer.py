"""TRL's side of chats.py. It prints the seconds of an epoch's steps, and their counted tokens."""

import json
import sys
import time
from typing import Any

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

SETTINGS: dict[str, dict[str, Any]] = {
    "padded": {"per_device_train_batch_size": 8},
    "one at a time": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
    "flattened": {"per_device_train_batch_size": 8, "padding_free": True, "max_length": None},
    "recomputed": {"per_device_train_batch_size": 8, "gradient_checkpointing": True},
}
SETTINGS["recomputed, one at a time"] = SETTINGS["one at a time"] | {"gradient_checkpointing": True}


class Clock(TrainerCallback):
    seconds = 0.0

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.seconds -= time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds += time.perf_counter()


def main(folder: str, scratch: str, setting: str) -> None:
    torch.set_flush_denormal(True)
    clock = Clock()
    common = {
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
    }
    trainer = SFTTrainer(
        folder,
        SFTConfig(
            f"{scratch}/trl",
            num_train_epochs=1,
            assistant_only_loss=True,
            report_to=[],
            model_init_kwargs={"dtype": torch.float32},
            **common | SETTINGS[setting],
        ),
        train_dataset=load_dataset("json", data_files=f"{scratch}/chats.jsonl", cache_dir=scratch)[
            "train"
        ],
        peft_config=LoraConfig(
            r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        callbacks=[clock],
    )
    counted = sum(int((batch["labels"] != -100).sum()) for batch in trainer.get_train_dataloader())
    trainer.train()
    print(json.dumps([clock.seconds, counted]))


if __name__ == "__main__":
    main(*sys.argv[1:])
