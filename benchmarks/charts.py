"""Draws the manual's charts from benchmarks/results. It needs matplotlib."""

from __future__ import annotations

import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.workloads import WORKLOADS

RESULTS, DOCS = Path(__file__).parent / "results", Path(__file__).parent.parent / "docs"


def read(name: str) -> dict:
    return json.loads((RESULTS / f"{name}.json").read_text())


def save(figure: plt.Figure, name: str) -> None:
    figure.savefig(DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None})


def speed() -> None:
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained", sharey=True)
    report = read("gpu")
    titles = {"adamw": "AdamW, fp32", "clipped": "Clip and AdamW, fp32", "bf16": "AdamW, bf16 weights"}
    for axis, (race, title) in zip(axes, titles.items(), strict=True):
        times = {
            (r["contender"], r["workload"]): r["wall_ms"]
            for r in report["results"]
            if r["race"] == race and "wall_ms" in r
        }
        names = list(dict.fromkeys(name for name, _ in times))
        base = next(name for name in names if name.startswith("torch") and "fused" in name)
        for index, name in enumerate(names):
            places = [(at, work) for at, work in enumerate(WORKLOADS) if (name, work) in times]
            speeds = [times[base, work] / times[name, work] for _, work in places]
            axis.bar(
                [at + (index + 0.5) / (len(names) + 1) - 0.45 for at, _ in places],
                speeds,
                1 / (len(names) + 1),
                label=name,
            )
        axis.axhline(1, color="black", linewidth=0.5)
        axis.set(title=title, yscale="log", xticks=range(len(WORKLOADS)), xticklabels=list(WORKLOADS))
        axis.legend(fontsize=7, loc="upper left", ncols=1 + (len(names) > 4))
    axes[0].set(ylabel="speed, relative to torch's fused step", ylim=(0.003, 300))
    figure.suptitle(report["machine"]["device"])
    save(figure, "speed")


def convergence() -> None:
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    titles = {"pretrain": "An 11M-parameter GPT, mean of 3 seeds", "finetune": "Fine-tuning distilgpt2 at lr 1e-5"}
    for axis, (task, title) in zip(axes, titles.items(), strict=True):
        for index, (name, curves) in enumerate(read(task)["curves"].items()):
            losses = [statistics.mean(curve[step] for curve in curves) for step in curves[0]]
            axis.plot(
                list(map(int, curves[0])), losses, label=name, linewidth=1 if index else 4, alpha=1 if index else 0.4
            )
        axis.set(title=title, xlabel="step", ylabel="validation loss")
    axes[0].legend()
    save(figure, "convergence")


if __name__ == "__main__":
    plt.rcParams["svg.fonttype"] = "none"
    speed()
    convergence()
