#!/usr/bin/env python3
"""Turns UTF-8 texts into one .npy file of token ids, with a Hugging Face tokenizer.

`lockstep tokenize` replaces this for byte-level BPE. It stays for other tokenizers, and for scripts
that call it. With --decode it turns the ids that `lockstep generate` prints back into text, and with --encode a
prompt into ids. It needs numpy and tokenizers.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer


def pieces(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while lines := file.readlines(1 << 20):
                yield "".join(lines)
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8: {error}")


def load(name: str) -> Any:
    """A tokenizer that neither cuts nor pads."""
    tokenizer = (
        Tokenizer.from_file(name) if Path(name).is_file() else Tokenizer.from_pretrained(name)
    )
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def pack(tokenizer: Any, texts: list[Path], out: Path) -> None:
    kind = np.dtype("<u2" if tokenizer.get_vocab_size() <= 1 << 16 else "<u4")
    end = tokenizer.token_to_id("<|endoftext|>")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=out.parent) as ids:  # The header needs their number.
        for path in texts:
            for piece in pieces(path):
                ids.write(
                    np.array(tokenizer.encode(piece, add_special_tokens=False).ids, kind).tobytes()
                )
            ids.write(np.array([] if end is None else [end], kind).tobytes())
        count = ids.tell() // kind.itemsize
        ids.seek(0)
        with out.open("wb") as file:
            header = {"descr": kind.str, "fortran_order": False, "shape": (count,)}
            np.lib.format.write_array_header_1_0(file, header)
            shutil.copyfileobj(ids, file)
    print(f"{count:,} tokens. Train with --vocab-size {tokenizer.get_vocab_size()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a tokenizer.json, or a name on the Hugging Face hub")
    parser.add_argument("out", type=Path, nargs="?", help="the .npy file to write")
    parser.add_argument("texts", type=Path, nargs="*")
    parser.add_argument("--encode", metavar="TEXT")
    parser.add_argument("--decode", action="store_true", help="read ids from standard input")
    flags = parser.parse_args()
    if not (flags.decode or flags.encode or (flags.texts and flags.out.suffix == ".npy")):
        parser.error("give a .npy file to write, and then the texts")

    tokenizer = load(flags.tokenizer)
    if flags.decode:
        print(tokenizer.decode([int(word) for word in sys.stdin.read().split()]))
    elif flags.encode:
        print(*tokenizer.encode(flags.encode, add_special_tokens=False).ids)
    else:
        pack(tokenizer, flags.texts, flags.out)


if __name__ == "__main__":
    main()
