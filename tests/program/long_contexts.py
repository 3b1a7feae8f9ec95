"""Llamas at contexts for which cuDNN's backward pass must be split."""

# (context, samples, heads, key/value heads, head size), and then the backward pass's calls and
# their largest workspace in MiB.
OTHER_SHAPES = [
    ((8192, 2, 32, 8, 128), 16, 528),  # Llama 3 8B
    ((16384, 1, 14, 2, 64), 6, 1548),  # Qwen2 0.5B: groups of 3, 2 and 2.
    ((16384, 1, 15, 5, 64), 5, 1548),  # SmolLM2 360M
    ((8192, 2, 12, 12, 64), 6, 512),  # GPT-2, with no grouping.
    ((16384, 1, 32, 1, 64), 16, 1032),  # Multi-query attention.
    ((3000, 5, 32, 8, 64), 10, 293),
    ((4099, 1, 15, 5, 64), 1, 517),  # Halves would be too small to fill a GPU.
    ((4099, 2, 30, 6, 64), 6, 345),
    ((2048, 7, 9, 3, 64), 2, 306),  # A prime number of samples.
    ((2047, 7, 9, 3, 64), 2, 306),  # An odd context leaves the second call unaligned.
]


def llama_flags(
    context,
    samples,
    heads=32,
    kv_heads=8,
    head_size=64,
    *,
    layers=1,
    hidden=64,
    vocabulary=64,
):
    """For examples/llama.ini. The attention is that of Llama 3.2 1B, unless it is given."""
    attention = f"attention({heads}, kv_heads={kv_heads}, bias=false, rope=500000)"
    block = f"residual{{rmsnorm {attention}}} residual{{rmsnorm swiglu({hidden})}}"
    model = (
        f"embedding({heads * head_size}) repeat({layers}){{{block}}} "
        "rmsnorm dense(outputs, bias=false, tied=true)"
    )
    flags = ["--model", model, "--context", context, "--vocab-size", vocabulary]
    return [*flags, "--batch", samples, "--micro-batch", samples, "--valid-split", 0.01]
