"""Draws the manual's charts from benchmarks/results. It needs matplotlib."""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

RESULTS, DOCS = Path(__file__).parent / "results", Path(__file__).parent.parent / "docs"


def read(name: str) -> dict:
    return json.loads((RESULTS / f"{name}.json").read_text())


def save(figure: plt.Figure, name: str) -> None:
    figure.savefig(DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None})


def training() -> None:
    report = read("training")
    rows = [row for row in report["results"] if row["task"] == "llama1b"]
    rows.sort(key=lambda row: statistics.median(row["steps_per_second"]))
    names = [row["set_up"] for row in rows]
    colours = ["tab:blue" if name.startswith("fusestep") else "tab:gray" for name in names]
    figure, (speed, memory, loss) = plt.subplots(1, 3, figsize=(10, 3.2), layout="constrained", sharey=True)
    bars = {
        speed: ("steps a second", [statistics.median(row["steps_per_second"]) for row in rows]),
        memory: ("peak GB", [row["peak_gb"] for row in rows]),
        loss: ("last loss", [statistics.median(last for _, last in row["losses"]) for row in rows]),
    }
    for axis, (label, values) in bars.items():
        axis.bar_label(axis.barh(names, values, color=colours), fmt="%.1f", padding=2)
        axis.set_xlabel(label)
        axis.margins(x=0.2)
    figure.suptitle(f"Whole training steps of Llama 1B with clipped AdamW, {report['machine']['device']}")
    save(figure, "training")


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
    axes[0].legend(*axes[1].get_legend_handles_labels(), fontsize="small")  # fine-tuning has one more curve
    save(figure, "convergence")


def time_to_loss() -> None:
    summaries = sorted(read("time_to_loss")["summaries"].values(), key=lambda summary: summary["parameters"])
    if not summaries or any(len(summary["devices"]) > 1 for summary in summaries):
        raise SystemExit("the chart needs benchmarks.time_to_loss to have summed up each size's runs on one device")
    figure, axes = plt.subplots(1, len(summaries), figsize=(10, 3.6), layout="constrained", squeeze=False)
    colours = {"AdamW": "tab:gray", "Muon": "tab:orange", "KLShampoo": "tab:blue"}
    for axis, summary in zip(axes[0], summaries, strict=True):
        rows = [row for row in summary["best"] if row["loss"] is not None]
        for row in rows:
            _, seconds, losses = zip(*row["curve"], strict=True)
            is_shorter = row["steps"] < rows[0]["steps"]
            style = dict(color=colours.get(row["optimizer"]), linestyle="--" if is_shorter else "-", linewidth=1)
            label = f"{row['optimizer']}, {row['steps']} steps"
            axis.plot(seconds, losses, label=label, marker="o", markersize=3, markevery=[-1], **style)
            if row["optimizer"] == "Muon":
                axis.axhline(losses[-1], color=colours["Muon"], linestyle=":", linewidth=1)
        # The first losses are so high that they would hide the differences at the end.
        lowest = min(row["curve"][-1][2] for row in rows)
        highest = max(row["curve"][len(row["curve"]) // 3][2] for row in rows)
        axis.set_ylim(lowest - 0.05 * (highest - lowest), highest)
        title = f"A GPT of {summary['parameters'] / 1e6:.0f}M parameters, {summary['devices'][0]}"
        axis.set(title=title, xlabel="seconds of training", ylabel="validation loss, on a sample")
        axis.legend()
    save(figure, "time_to_loss")


if __name__ == "__main__":
    charts = {chart.__name__: chart for chart in (training, convergence, time_to_loss)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(charts), default=list(charts))
    plt.rcParams["svg.fonttype"] = "none"
    for name in parser.parse_args().only:
        charts[name]()
