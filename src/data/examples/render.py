"""Reads examples, and renders chats with a model's template. helper.cpp runs it.

Its arguments are two open files. The request has a line of settings, and then for each source a line
that describes it, followed by its text. The answer gets a line for each example: its text, and the
ranges of bytes that are answers. A refusal goes to standard error, with the status 2.
"""

import sys

del sys.path[0]  # The working folder may have modules of any name.

import csv
import datetime
import functools
import io
import json
import os
import random
import re
import resource
import signal
from collections.abc import Iterator
from typing import IO, Any, NoReturn

Row = dict[str, Any]
Span = tuple[int, int]

SECONDS_FOR_AN_EXAMPLE = 10
MOST_MEMORY = 4 << 30  # That rendering may add.
TODAY = datetime.datetime(2024, 7, 26)  # What Llama 3's templates take where they have no clock.
OPEN, CLOSE, MARK = "\ufdd0", "\ufdd1", "\ufdd2"  # Unicode keeps these for a program's own use.
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
ROLES |= {"function_call": "assistant", "observation": "tool"}


class Refusal(Exception):
    """Its text is for the user."""


def refuse(text: str) -> NoReturn:
    raise Refusal(text)


def lacks(package: str, purpose: str) -> NoReturn:
    refuse(
        f"{purpose} needs {package}, which {sys.executable} lacks. Run: {sys.executable} -m pip "
        f"install {package}, or name another Python in LOCKSTEP_PYTHON"
    )


def without_nulls(value: Any) -> Any:
    """Arrow gives every record the fields of all, also in the JSON that datasets writes."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def parquet_rows(path: str) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        lacks("pyarrow", "Parquet")
    batches = pyarrow.parquet.ParquetFile(path).iter_batches(256, use_threads=False)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield f"row {number}", without_nulls(row)


def csv_rows(text: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(sys.maxsize)
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    names = [name.strip() for name in next(reader, [])]
    for cells in (cells for cells in reader if "".join(cells).strip()):
        if len(cells) != len(names):
            refuse(f"line {reader.line_num} has {len(cells)} cells, and the header {len(names)}")
        row = dict(zip(names, cells, strict=False))
        yield f"line {reader.line_num}", {name.lower(): row[name] for name in row} | row


def json_lines(text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except ValueError:
            refuse(f"line {number} is not a whole JSON object")


def rows_of(source: Row, request: IO[bytes]) -> Iterator[tuple[str, Any]]:
    """Each row with its place, for messages."""
    text = request.read(source["bytes"]).decode()
    if source["kind"] == "parquet":
        return parquet_rows(source["name"])
    if source["kind"] == "array":
        return ((f"item {number}", row) for number, row in enumerate(json.loads(text), 1))
    return csv_rows(text) if source["kind"] == "csv" else json_lines(text)


@functools.cache
def compiled(source: str) -> Any:
    """The environment is the one that transformers documents for chat templates."""
    try:
        from jinja2 import ext, nodes, sandbox
    except ImportError:
        lacks("jinja2", "a chat template")

    def parse_generation(_: Any, parser: Any) -> Any:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (nodes.Output([nodes.TemplateData(mark)]) for mark in (OPEN, CLOSE))
        return nodes.Scope([opening, *body, closing])

    generation = type(
        "Generation", (ext.Extension,), {"tags": {"generation"}, "parse": parse_generation}
    )
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = lambda text: refuse(f"the chat template says: {text}")
    environment.globals["strftime_now"] = TODAY.strftime
    with open("/proc/self/statm") as sizes:
        most = int(sizes.read().split()[0]) * resource.getpagesize() + MOST_MEMORY
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (most, resource.RLIM_INFINITY))
    return environment.from_string(source)


def parsed(value: Any) -> Any:
    """A table holds a list as JSON."""
    if isinstance(value, str) and value.startswith(("[{'", "{'")):
        refuse(
            "a cell holds Python's spelling of turns, which is no JSON. Save the data with to_json or to_parquet"
        )
    return json.loads(value or "null") if isinstance(value, str) else value


def as_message(turn: Any) -> Row:
    if not isinstance(turn, dict) or not {"role", "from"} & turn.keys():
        refuse("a turn is no object with a role")
    if turn.get("weight") not in (None, 1):
        refuse("a turn has a weight, which is not built. Make the last answer a completion instead")
    message = {
        key: value for key, value in without_nulls(turn).items() if key not in ("from", "value")
    }
    role = str(turn.get("role", turn.get("from"))).lower()
    content = turn.get("content", turn.get("value"))
    if content is None and not turn.get("tool_calls"):
        refuse(f"a turn of {role} has no content")
    if isinstance(content, list):
        if any(part.get("type") != "text" for part in content):
            refuse("a turn has a part that is not text")
        content = "".join(part["text"] for part in content)
    return message | {"role": ROLES.get(role, role), "content": text_in(content or "", "a turn")}


def text_in(value: Any, name: str) -> str:
    if not isinstance(value, str):
        refuse(f"{name} is {'missing' if value is None else 'not a text'}")
    return value


def turns_or_text(value: Any) -> Any:
    has_turns = isinstance(value, str) and re.match(r"""\[\{['"](role|content)['"]:""", value)
    return parsed(value) if has_turns else value


def shared_start(one: str, other: str) -> int:
    return len(other) if one.startswith(other) else len(os.path.commonprefix([one, other]))


class Chat:
    """One row's tools and options, with the model's template."""

    def __init__(self, settings: Row, row: Row) -> None:
        tools = without_nulls(parsed(row.get("tools"))) or None
        source = settings["template"]
        if isinstance(source, list):
            named = {entry["name"]: entry["template"] for entry in source}
            source = named.get("tool_use" if tools and "tool_use" in named else "default")
        if not source:
            refuse(
                "it is a chat, and the model has no chat template. Start from one that has, such as an Instruct model"
            )
        self.template = compiled(source)
        options = parsed(row.get("chat_template_kwargs")) or {}
        self.variables = settings["tokens"] | {"tools": tools, "documents": None} | options

    def marked(self, messages: list[Row], prompts: bool = False) -> str:
        random.seed(0)
        return str(
            self.template.render(self.variables, messages=messages, add_generation_prompt=prompts)
        )

    def render(self, messages: list[Row], prompts: bool = False) -> str:
        return self.marked(messages, prompts).replace(OPEN, "").replace(CLOSE, "")

    def check_shows_calls(self, messages: list[Row]) -> None:
        bare = [
            {key: value for key, value in turn.items() if key != "tool_calls"} for turn in messages
        ]
        if any(turn.get("tool_calls") for turn in messages) and self.render(bare) == self.render(
            messages
        ):
            refuse("it has tool_calls, which this model's chat template leaves out")

    def with_answers(self, messages: list[Row], needs_spans: bool) -> tuple[str, list[Span]]:
        self.check_shows_calls(messages)
        first, *blocks = self.marked(messages).split(OPEN)
        text, spans = first, []
        for block in blocks:
            inside, _, after = block.partition(CLOSE)
            spans.append((len(text), len(text) + len(inside)))
            text += inside + after
        if not blocks and needs_spans:
            for turn, message in enumerate(messages):
                if message["role"] == "assistant" and turn > 0:
                    spans.append(self.find_answer(messages, turn, text))
        return text, spans

    def find_answer(self, messages: list[Row], turn: int, text: str) -> Span:
        """From the end of the generation prompt to the end of the turn."""
        before, through = self.render(messages[:turn], True), self.render(messages[: turn + 1])
        if text.startswith(through) and through.startswith(before):
            return len(before), len(through)
        # The template rewrites earlier turns. So mark this one's end, and look for what surrounds any answer.
        question = [{"role": "user", "content": "a"}]
        asked, prompted = self.render(question), self.render(question, True)
        answered = self.render([*question, {"role": "assistant", "content": MARK}])
        header = prompted[shared_start(asked, prompted) : shared_start(answered, prompted)]
        header, closing = (
            header.partition("\n")[0] + "\n" if "\n" in header.strip() else header,
            answered.partition(MARK)[2],
        )
        changed = messages[turn] | {"content": messages[turn]["content"] + MARK}
        marked = self.render([*messages[:turn], changed, *messages[turn + 1 :]])
        inside = shared_start(text, marked)
        start, end = text.rfind(header, 0, inside), text.find(closing.rstrip(), inside)
        if not header or not closing.strip() or MARK not in marked or min(start, end) < 0:
            refuse(
                "the chat template does not show where an answer lies. Put {% generation %} blocks "
                "in it, or give --loss-on all"
            )
        return start + len(header), end + shared_start(text[end:], closing)


def completed(settings: Row, row: Row, prompt: Any, completion: Any) -> Row:
    if isinstance(prompt, list):
        chat = Chat(settings, row)
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        asked = [*map(as_message, prompt)]
        whole = [*asked, *map(as_message, completion)]
        chat.check_shows_calls(whole)
        start, text = chat.render(asked, True), chat.render(whole)
        return {
            "kind": "chat",
            "text": text,
            "spans": [(shared_start(text, start), len(text))],
            "prompt": start,
        }
    text = text_in(prompt, "the prompt") + text_in(completion, "the completion")
    return {"kind": "completion", "text": text, "spans": [(len(prompt), len(text))]}


def example_of(row: Any, settings: Row) -> Row:
    if not isinstance(row, dict):
        refuse("it is not a JSON object")
    field = settings["field"]
    has_text = isinstance(row.get(field), str)
    if not settings["only_text"] and not (has_text and settings["prefers_text"]):
        system = [{"role": "system", "content": row["system"]}] if row.get("system") else []
        for name in ("messages", "conversations", "conversation"):
            if row.get(name):
                messages = [*map(as_message, parsed(row[name]))]
                messages = messages if messages[0]["role"] == "system" else system + messages
                text, spans = Chat(settings, row).with_answers(messages, not settings["counts_all"])
                return {"kind": "chat", "text": text, "spans": spans}
        if "prompt" in row and "completion" in row:
            if str(row.get("label")).lower() in ("false", "0"):
                refuse("its label marks the completion as a bad one. Leave such rows out")
            return completed(
                settings, row, *(turns_or_text(row[name]) for name in ("prompt", "completion"))
            )
        if "instruction" in row and "output" in row:
            parts = [
                text_in(row["instruction"], "the instruction"),
                text_in(row.get("input") or row.get("context") or "", "the input"),
            ]
            prompt, output = "\n\n".join(filter(None, parts)), text_in(row["output"], "the output")
            if not settings["template"]:
                return completed(settings, row, prompt + "\n\n", output)
            history = [
                {"role": role, "content": said}
                for pair in parsed(row.get("history")) or []
                for role, said in zip(("user", "assistant"), pair, strict=False)
            ]
            asked = [*system, *history, {"role": "user", "content": prompt}]
            return example_of(
                row | {"messages": [*asked, {"role": "assistant", "content": output}]}, settings
            )
    if not has_text:
        refuse(
            f'it has no text in the field "{field}", and no messages, conversations, prompt with '
            f"completion, or instruction with output. Its fields are {', '.join(row)[:200]}. "
            "Rename them so, or name one to learn as plain text with --text-field"
        )
    return {"kind": "text", "text": row[field], "spans": []}


def in_bytes(example: Row) -> bytes:
    """Half a surrogate pair becomes U+FFFD, which also takes three bytes."""
    text = example["text"]
    example["spans"] = [
        [len(text[:end].encode(errors="surrogatepass")) for end in span]
        for span in example["spans"]
    ]
    line = json.dumps(example, ensure_ascii=False) + "\n"
    return line.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def too_slow(*_: object) -> NoReturn:
    refuse(f"the chat template took more than the limit of {SECONDS_FOR_AN_EXAMPLE} seconds")


def main() -> int:
    signal.signal(signal.SIGVTALRM, too_slow)
    place = ""
    with open(sys.argv[1], "rb") as request, open(sys.argv[2], "wb") as answer:
        settings = json.loads(request.readline())
        try:
            for source in map(json.loads, request):
                place = source["name"]
                for where, row in rows_of(source, request):
                    place = f"{source['name']} {where}"
                    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_FOR_AN_EXAMPLE)
                    answer.write(in_bytes(example_of(row, settings) | {"place": place}))
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                    place = source["name"]
        except Exception as error:  # noqa: BLE001 (a stranger's template may raise anything)
            kind = "" if isinstance(error, Refusal) else f"{type(error).__name__}: "
            print(f"{place}: {kind}{str(error)[:600].rstrip('.')}.", file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
