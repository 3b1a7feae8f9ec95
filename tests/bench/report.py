"""Takes the measurements, and prints them. Those with marks in docs/performance.md go there."""

import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import chats
import distance
import hook_tables
import large
import llama
import measure
import partition
import pictures
import pretrained
import sites
import users_files
from matplotlib import pyplot

PAGE = measure.ROOT / "docs/performance.md"
LINKS = {"One host": None, "1 Gbit/s": "1gbit", "100 Mbit/s": "100mbit"}


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [list(header)]
    lines += [["---"] * len(lines[0]), *map(list, rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def steps() -> str:
    times = {link: measure.step_times(rate) for link, rate in LINKS.items()}
    rows = [[name, *(f"{each[name]:.1f}" for each in times.values())] for name in times["One host"]]

    def lead(each: dict[str, float], peers: str) -> str:
        ours, theirs = (
            min(t for name, t in each.items() if name.startswith(who))
            for who in ("Lockstep", peers)
        )
        return f"**{theirs / ours:.2f}x**"

    for title, peers in (("default DDP", "DDP default"), ("DDP's best", "DDP")):
        rows.append(
            [f"Lockstep's best over {title}", *(lead(each, peers) for each in times.values())]
        )
    return table(["ms a step", *times], rows)


def race() -> str:
    seconds = measure.seconds_to_accuracy()
    return table(
        ["", *seconds], [["Seconds", *(f"{s:.1f}" if s else "never" for s in seconds.values())]]
    )


def allreduce() -> str:
    sizes = ["4KiB", "64KiB", "1MiB", "16MiB"]
    found = {"One host": measure.allreduce_times(None, 2, ",".join([*sizes, "256MiB"]))}
    for count in (2, 4):
        for gigabits in (10, 1):
            found[f"{count} hosts, {gigabits} Gbit/s"] = measure.allreduce_times(
                f"{gigabits}gbit", count, ",".join(sizes)
            )

    def one_table(title: str, case: int, cell: str) -> str:
        """Each size has three cases: MPI_Allreduce, then `auto` with fp32 and with 1bit."""
        rows = [
            [link, *(cell.format(**result) for result in results[case::3]), ""][: len(sizes) + 2]
            for link, results in found.items()
        ]
        return table([title, *sizes, "256MiB"], rows)

    return "\n\n".join(
        [
            one_table("`MPI_Allreduce`, ms", 0, "{ms:.3g}"),
            one_table("Speed-up with `fp32`", 1, "{speed_up:.2f}x"),
            one_table("Speed-up with `1bit`", 2, "{speed_up:.1f}x"),
        ]
    )


def link_bytes() -> str:
    sent = measure.bytes_on_the_link()
    rows = [
        ["Bytes a step", *(f"{n:,.0f}" for n in sent.values())],
        ["Times fewer", *(f"{sent['fp32'] / n:.2f}" for n in sent.values())],
    ]
    return table(["", *(f"`{codec}`" for codec in sent)], rows)


def saving() -> str:
    return f"Saving every 100 steps adds {measure.cost_of_saving():.1%} to the mean step."


def accuracy() -> str:
    rows = [
        [name, *(f"{a:.4f}" for a in [*each, statistics.mean(each)])]
        for name, each in measure.accuracies().items()
    ]
    return table(["Test accuracy", "Seed 1", "Seed 2", "Seed 3", "Mean"], rows)


def ngram() -> str:
    rows = []
    for link in ("One host", "1 Gbit/s"):
        times = measure.ngram_step_times(LINKS[link])
        theirs, *ours = times.values()
        rows.append([link, *(f"{t:.2f}" for t in times.values()), f"**{theirs / min(ours):.2f}x**"])
    return table(["ms a step", *times, "Speed-up"], rows)


def vocabulary() -> str:
    rows = [
        [f"{size:,}", f"{ms:.2f}", f"{sent:,.0f}"]
        for size, (ms, sent) in measure.steps_by_vocabulary().items()
    ]
    return table(["Vocabulary", "ms a step", "Bytes a step"], rows)


def perplexity() -> str:
    rows = [[name, *(f"{p:.1f}" for p in each)] for name, each in measure.perplexities().items()]
    return table(["Validation perplexity", "Epoch 1", "Epoch 2", "Epoch 3"], rows)


def networks() -> str:
    rows = []
    for example in ("cnn", "gpt"):
        (their_ms, their_mib), (ms, mib) = measure.network_steps(example).values()
        rows.append(
            [
                f"`{example}.ini`",
                f"{their_ms:.1f}",
                f"{ms:.1f}",
                f"**{their_ms / ms:.2f}x**",
                f"{their_mib:.0f}",
                f"{mib:.0f}",
            ]
        )
    return table(["", "DDP, ms", "Lockstep, ms", "Speed-up", "DDP, MiB", "Lockstep, MiB"], rows)


def large_models() -> str:
    rows = []
    peak = large.peak_gflops()
    for ranks in (1, 2):
        for name, workload in large.WORKLOADS.items():
            times, flops = large.step_times(workload, ranks)
            ours = times["Lockstep"]
            rows.append(
                [
                    name,
                    str(ranks),
                    *(f"{ms:.0f}" for ms in times.values()),
                    f"**{times['PyTorch'] / ours:.2f}x**",
                    f"{flops / ours / 1e6 / peak:.0%}",
                ]
            )
    leads = ["Speed-up", f"Share of {peak:.0f} GFLOP/s"]
    return table(["ms a step", "Ranks", *times, *leads], rows)


def compiled_models() -> str:
    rows = []
    for name in ("Transformer", "ResNet", "LSTM"):
        theirs, ours = large.compiled_times(large.WORKLOADS[name])
        rows.append([name, f"{theirs:.0f}", f"{ours:.0f}", f"{theirs / ours:.2f}x"])
    return table(["ms a step", "`torch.compile`", "Lockstep", "Speed-up"], rows)


def partitioned() -> str:
    header = ["", "A step on 2 ranks, ms", "Peak of 4 ranks, MiB", "Muon's update on 2 ranks, ms"]
    return table(header, partition.rows())


def lora_on_chats() -> str:
    return table(["", "Counted tokens a second", "Peak, MiB"], chats.rows())


def long_llama() -> str:
    times = ["transformers, ms", "Lockstep, ms", "Speed-up", "Share of the peak"]
    memory = ["transformers, MiB", "Lockstep, MiB", "With a save", "As printed"]
    return table(["`--recompute`", *times, *memory], llama.rows())


def precision() -> str:
    rows = [
        [name, *(f"{score:.4f}" for score in each)]
        for name, each in measure.scores_by_precision().items()
    ]
    return table(["Validation", "Seed 1", "Seed 2", "Seed 3"], rows)


def images() -> str:
    return table(
        ["", "Test accuracy"],
        [[name, f"{a:.4f}"] for name, a in measure.image_accuracies().items()],
    )


def gpt_codecs() -> str:
    found = measure.gpt_losses()
    rows = [
        [f"`{codec}`", f"{found['fp32'][0] / sent:.1f}", f"{loss:.3f}", str(steps), f"{early:.3f}"]
        for codec, (sent, loss, steps, early) in found.items()
    ]
    return table(
        ["", "Times fewer bytes", "Loss after 1,500 steps", "Steps in 45 s", "Loss after 45 s"],
        rows,
    )


def gpt_seeds() -> str:
    rows = [
        [name, *(f"{loss:.3f}" for loss in each)]
        for name, each in measure.gpt_losses_by_seed().items()
    ]
    return table(["Loss after 1,500 steps", "Seed 2", "Seed 3"], rows)


def files() -> str:
    rate, mib, numbers = users_files.csv_loading()
    rows = [
        [name, *(f"{n:.0f}" for n in each)] for name, each in users_files.memory_by_size().items()
    ]
    return (
        f"A CSV file of 1 GB loads at {rate:.0f} MB/s, in {mib:.0f} MiB for {numbers:.0f} MiB of numbers.\n\n"
        + table(["Peak private MiB in an epoch", "200 MB of samples", "2 GB"], rows)
    )


def int8_rows(example: str, trained: Path) -> list[list[str]]:
    return [
        [f"`{example}.ini`, {name}", f"{accuracy:.4f}", f"{size:.3f}", f"{rate:,.0f}"]
        for name, (accuracy, size, rate) in users_files.int8_scores(example, trained).items()
    ]


def int8() -> str:
    rows = []
    for example in ("mlp", "cnn"):
        with tempfile.TemporaryDirectory() as out:
            config = str(measure.ROOT / f"examples/{example}.ini")
            measure.Hosts(None).run(
                measure.PROGRAM, "train", "--config", config, "--codec", "fp32", "--out", out
            )
            rows += int8_rows(example, Path(out, "latest.h5"))
    return table(["", "Test accuracy", "Size", "Samples a second"], rows)


def picture_speed() -> str:
    return table(["Pictures a second", "`ImageFolder`", "Lockstep", "Speed-up"], pictures.rows())


def hook_speed() -> str:
    header = ["", "ResNet-18, ms", "GPT-2, ms", "ResNet-18, MB sent", "GPT-2, MB sent"]
    return table(header, hook_tables.speed_rows())


def hook_quality() -> str:
    header = ["Held-out loss of three seeds", "ResNet-18, SGD", "GPT-2, AdamW"]
    return table(header, hook_tables.quality_rows())


def tokenizing() -> str:
    header = ["MB a second", "tokenizers", "Lockstep", "Speed-up", "The same ids"]
    return table(header, pretrained.tokenizing_rows())


def tuning() -> str:
    header = ["", "transformers, ms", "Lockstep, ms", "transformers, MiB", "Lockstep, MiB"]
    return table(header, pretrained.tuning_rows())


def generation() -> str:
    peers = ["transformers fp32", "transformers bf16", "llama.cpp fp16"]
    return table(
        ["Tokens a second", *peers, "Lockstep", "Over transformers"], pretrained.generation_rows()
    )


def local_quality() -> str:
    return table(["", "Loss of three seeds", "Times fewer bytes"], distance.quality_rows())


def distant_steps() -> str:
    alone, site = sites.step_times()
    return f"A mean step takes {site:.1f} ms at a site, and {alone:.1f} ms alone."


def draw_race(results: dict[str, list[measure.Json]]) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "lockstep"}
    figure, panel = pyplot.subplots(figsize=(8, 3.2), layout="tight")
    colours = ["#808080", "#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#cc79a7"]
    for (name, runs), colour in zip(results.items(), colours, strict=False):
        curve = runs[0]["curve"][1:]
        panel.plot(*zip(*curve, strict=True), ".-", color=colour, label=name.replace("`", ""))
    panel.set(xlabel="seconds", ylabel="held-out loss", xlim=0)
    panel.set_title("A Llama of 1.4 million parameters on two CPU hosts, at 10 Mbit/s and 80 ms")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    figure.savefig(PAGE.with_name("distance.svg"), metadata={"Date": None, "Creator": None})


def race_table(name: str, results: dict[str, list[measure.Json]]) -> str:
    if name == "llama":
        draw_race(results)
    header = [
        "",
        "Step, ms",
        f"Seconds to {sites.RACES[name][1]}",
        "In all",
        "Last loss",
        "MB sent",
    ]
    return table(header, sites.race_rows(name, results))


def publish(part: str, text: str) -> None:
    marks = re.compile(f"(<!-- {part} -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(marks.sub(lambda found: f"{found[1]}{text}\n{found[2]}", PAGE.read_text()))
    print(text, end="\n\n", flush=True)


PARTS: dict[str, Callable[[], str]] = {
    "large": large_models,
    "compiled": compiled_models,
    "llama": long_llama,
    "partition": partitioned,
    "chats": lora_on_chats,
    "precision": precision,
    "steps": steps,
    "hook": hook_speed,
    "hook-quality": hook_quality,
    "tokenizing": tokenizing,
    "tuning": tuning,
    "generation": generation,
    "llama-race": lambda: race_table("llama", sites.race("llama")),
    "resnet-race": lambda: race_table("resnet", sites.race("resnet")),
    "distant-steps": distant_steps,
    "local-quality": local_quality,
    "race": race,
    "allreduce": allreduce,
    "bytes": link_bytes,
    "saving": saving,
    "networks": networks,
    "images": images,
    "gpt": gpt_codecs,
    "seeds": gpt_seeds,
    "ngram": ngram,
    "vocabulary": vocabulary,
    "perplexity": perplexity,
    "files": files,
    "pictures": picture_speed,
    "int8": int8,
    "accuracy": accuracy,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"unknown part {unknown.pop()}: choose from {', '.join(PARTS)}")
    for name in sys.argv[1:] or PARTS:
        publish(name, PARTS[name]())
