"""The peers' side of pretrained.py. Each job prints its figure last."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedModel

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def tokenize(folder: str, text: str, out: str) -> float:
    """Seconds in the library's fastest call alone, on all cores."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    own = type(tokenizer.backend_tokenizer).from_file(f"{folder}/tokenizer.json")
    documents = [json.loads(line)["text"] for line in Path(text).read_bytes().splitlines()]
    start = time.perf_counter()
    encoded = own.encode_batch_fast(documents)
    seconds = time.perf_counter() - start
    np.save(out, [i for each in encoded for i in (*each.ids, tokenizer.eos_token_id)])
    return seconds


def step_ms(model: PreTrainedModel, precision: str, batches: tuple[int, int, int]) -> list[float]:
    """Trains with fp32 master weights and fused AdamW, on ids of shape (steps, batch, context)."""
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    times = []
    for ids in torch.randint(model.config.vocab_size, batches):
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(1000 * (time.perf_counter() - start))
    return times


def tune(folder: str, precision: str, steps: str) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return statistics.median(step_ms(model, precision, (int(steps), 4, 256))[2:])


def llama(config: str, precision: str, recompute: str, steps: str) -> float:
    torch.set_flush_denormal(True)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**json.loads(config)))
    if recompute == "all":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batches = (int(steps), 1, model.config.max_position_embeddings)
    return statistics.median(step_ms(model, precision, batches)[1:])


def generate(folder: str, precision: str, prompt: str, count: str) -> float:
    """Tokens a second, once the model is warm."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=TYPES[precision])
    ids = AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt").input_ids

    def seconds(length: int) -> float:
        start = time.perf_counter()
        with torch.inference_mode():
            model.generate(ids, do_sample=False, min_new_tokens=length, max_new_tokens=length)
        return time.perf_counter() - start

    seconds(4)
    return int(count) / (seconds(1 + int(count)) - seconds(1))


def write_gguf(folder: str, out: str) -> float:
    """A Llama's weights in fp16, with as much of its description as llama-bench needs."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().numpy().astype(np.float16 if weight.ndim == 2 else np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(out).stat().st_size


JOBS: dict[str, Callable[..., float]] = {
    "tokenize": tokenize,
    "tune": tune,
    "llama": llama,
    "generate": generate,
    "gguf": write_gguf,
}

if __name__ == "__main__":
    print(JOBS[sys.argv[1]](*sys.argv[2:]))
