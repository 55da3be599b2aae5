"""How soon does KLShampoo reach tuned Muon's validation loss? Pretrains a GPT on the installed packages' source.

Each optimizer runs at each of its rates, and with more seeds at the best. KLShampoo then runs a shorter schedule, and
the length at which it would end at Muon's loss is interpolated. Runs that the JSON file already has are skipped.
It needs tokenizers, and is meant for a GPU. `python -m benchmarks.charts --only time_to_loss` draws the result.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import inspect
import json
import math
import statistics
import sysconfig
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

import fusestep
from benchmarks import corpus, measure, pretraining
from benchmarks.pretraining import SIZES, VALIDATION_BATCHES, Run

BASELINE, CHALLENGER = "Muon", "KLShampoo"
RATES = {"Muon": [0.008, 0.012, 0.018], "KLShampoo": [0.006, 0.009, 0.013], "AdamW": [0.0005, 0.001, 0.002]}
Row = dict[str, Any]


def _as_in_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _default_arguments(run: Run) -> Row:
    parameters = inspect.signature(getattr(fusestep, run.optimizer)).parameters.values()
    return _as_in_json({each.name: each.default for each in parameters if each.default is not each.empty})


def _arguments(run: Run) -> Row:
    """Includes the constructor's defaults, so that an old run does not pass for one with a new default."""
    return _default_arguments(run) | _as_in_json(run.keywords())


def _is_of(row: Row, run: Run) -> bool:
    if any(row[key] != getattr(run, key) for key in ("optimizer", "steps", "seed", "size")):
        return False
    return _default_arguments(run) | row["arguments"] == _arguments(run)


class Report:
    """The JSON file, with a row for each run and a summary for each size."""

    def __init__(self, path: Path) -> None:
        saved = json.loads(path.read_text()) if path.exists() else {}
        self.path, self.rows, self.summaries = path, saved.get("results", []), saved.get("summaries", {})

    def find(self, run: Run) -> Row | None:
        return next((row for row in self.rows if _is_of(row, run)), None)

    def add(self, run: Run, result: Row) -> None:
        if old := self.find(run):
            self.rows.remove(old)
            self.summaries.pop(run.size, None)  # it may rest on the old row
        self.rows.append(asdict(run) | result | {"arguments": _arguments(run)})
        self.save()

    def save(self) -> None:
        text = json.dumps({"summaries": self.summaries, "results": self.rows})
        self.path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.path.with_name(f"{self.path.name}.new")
        unfinished.write_text(text.replace('{"optimizer"', '\n{"optimizer"') + "\n")
        unfinished.replace(self.path)


@dataclass
class Procedure:
    size: str
    steps: int
    rates: dict[str, list[float]]
    seeds: int
    shorter: float
    """The challenger's shorter schedule as a share of the steps, or 0 for none."""

    def tuning(self, optimizer: str) -> list[Run]:
        return [Run(optimizer, lr, self.steps, 0, self.size) for lr in self.rates[optimizer]]

    def at_best_rate(self, optimizer: str, report: Report) -> list[list[Run]]:
        """Returns each schedule's run for each seed, or nothing until every rate has been tried."""
        if not all(map(report.find, self.tuning(optimizer))):
            return []
        best = min(self.tuning(optimizer), key=lambda run: report.find(run)["loss"] or math.inf)
        lengths = [self.steps]
        if optimizer == CHALLENGER and self.shorter:
            lengths.append(round(self.shorter * self.steps))
        return [[replace(best, steps=steps, seed=seed) for seed in range(self.seeds)] for steps in lengths]

    def missing(self, report: Report) -> Iterator[Run]:
        """Yields the runs that the report lacks. Those that follow depend on the rows that it has gained by then."""
        for optimizer in self.rates:
            yield from (run for run in self.tuning(optimizer) if not report.find(run))
            for runs in self.at_best_rate(optimizer, report):
                yield from (run for run in runs if not report.find(run))


def _mean_of(rows: list[Row]) -> Row:
    """Averages the runs of several seeds. The losses are None if one diverged."""
    losses = [row["loss"] for row in rows]
    points = zip(*(row["curve"] for row in rows), strict=False)
    return {key: rows[0][key] for key in ("optimizer", "lr", "steps")} | {
        "loss": None if None in losses else round(statistics.mean(losses), 5),
        "losses": losses,
        "seconds": round(statistics.mean(row["seconds"] for row in rows), 4),
        "curve": [[round(statistics.mean(values), 4) for values in zip(*point, strict=True)] for point in points],
    }


def interpolated(target: Row, shorter: Row, full: Row) -> Row | None:
    """Returns the schedule that would end at the target's loss, if the loss is linear in the steps' logarithm.

    It is None if a run diverged, or if more steps did not lower the loss.
    """
    if None in (target["loss"], shorter["loss"], full["loss"]) or full["loss"] >= shorter["loss"]:
        return None
    way = (shorter["loss"] - target["loss"]) / (shorter["loss"] - full["loss"])
    steps = shorter["steps"] * (full["steps"] / shorter["steps"]) ** way
    step_seconds = (full["seconds"] - shorter["seconds"]) / (full["steps"] - shorter["steps"])
    seconds = shorter["seconds"] + (steps - shorter["steps"]) * step_seconds
    found = {"loss": target["loss"], "steps": steps, "seconds": seconds, "extrapolated": not 0 <= way <= 1}
    return found | {"steps_ratio": target["steps"] / steps, "seconds_ratio": target["seconds"] / seconds}


def summary_of(procedure: Procedure, report: Report) -> Row:
    """Sums up a procedure that has all its runs. It has no seconds if the best runs were on different devices."""
    schedules = [runs for name in procedure.rates for runs in procedure.at_best_rate(name, report)]
    rows = [[report.find(run) for run in runs] for runs in schedules]
    best = list(map(_mean_of, rows))
    devices = sorted({row["machine"]["device"] for seeds in rows for row in seeds})
    summary = {"parameters": rows[0][0]["parameters"], "devices": devices, "rates": procedure.rates, "best": best}
    baseline, challenger = ([row for row in best if row["optimizer"] == name] for name in (BASELINE, CHALLENGER))
    if baseline and len(challenger) == 2:
        summary["to_target"] = interpolated(baseline[0], shorter=challenger[1], full=challenger[0])
    if len(devices) > 1:
        for row in [*best, summary.get("to_target") or {}]:
            for key in ("seconds", "seconds_ratio", "curve"):
                row.pop(key, None)
    return summary


def _loss_text(loss: float | None) -> str:
    return "diverged" if loss is None else f"{loss:.4f}"


def summary_lines(summary: Row) -> Iterator[str]:
    yield f"{summary['parameters'] / 1e6:.1f}M parameters on {' and '.join(summary['devices'])}, at the best rates:"
    for row in summary["best"]:
        line = f"{row['optimizer']:10} lr {row['lr']:<6} {row['steps']:5} steps  loss {_loss_text(row['loss'])}"
        line += f" ({', '.join(map(_loss_text, row['losses']))})"
        if "seconds" in row:
            line += f"  {row['seconds']:.2f} s"
        rates = summary["rates"][row["optimizer"]]
        if len(rates) > 1 and row["lr"] in (min(rates), max(rates)):
            line += "  (the rate is at an end of those tried)"
        yield line
    if found := summary.get("to_target"):
        how = "extrapolated" if found["extrapolated"] else "interpolated"
        yield f"{CHALLENGER} would end at {BASELINE}'s loss, {found['loss']:.4f}, in {found['steps']:.0f} steps ({how})"
        yield f"{BASELINE}'s steps over those: {found['steps_ratio']:.3f}"
        if "seconds" in found:
            yield f"{BASELINE}'s seconds over its {found['seconds']:.2f}: {found['seconds_ratio']:.3f}"
    elif "to_target" in summary:
        yield f"No time to {BASELINE}'s loss: a run diverged, or {CHALLENGER}'s shorter schedule did no worse"
    if len(summary["devices"]) > 1:
        yield "Seconds on different devices are not compared. Repeat those runs on one, with --run and --again"


def _parsed_run(text: str, size: str, steps: int) -> Run:
    optimizer, *pairs = text.split()
    settings: Row = {"steps": steps, "seed": 0, "size": size}
    for key, _, value in (pair.partition("=") for pair in pairs):
        settings[key] = value
        with contextlib.suppress(ValueError, SyntaxError):  # then it is a string
            settings[key] = ast.literal_eval(value)
    if "lr" not in settings:
        raise ValueError(f"the run {text!r} has no rate: add lr=...")
    return Run(optimizer, *(settings.pop(key) for key in ("lr", "steps", "seed", "size")), options=settings)


def _parsed_rates(texts: list[str]) -> dict[str, list[float]]:
    pairs = (text.partition("=") for text in texts)
    return {optimizer: [float(rate) for rate in rates.split(",")] for optimizer, _, rates in pairs}


def _check(run: Run) -> None:
    if run.size not in SIZES or type(run.steps) is not int or run.steps < 1:
        raise ValueError(f"'{run}' needs a size from {list(SIZES)}, and a whole number of steps from 1")
    pretraining.check(run)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--size", choices=list(SIZES), default="34M", help="gpt2 has GPT-2 small's 12 layers of width 768")
    add("--steps", type=int, default=600)
    add("--rates", nargs="+", metavar="NAME=LR,LR", help=f"the optimizers to compare; default: {RATES}")
    add("--seeds", type=int, default=2)
    add("--shorter", type=float, default=0.86, help=f"{CHALLENGER}'s shorter schedule as a share of the steps, or 0")
    add("--run", nargs="+", help="only these runs, each like 'Muon lr=0.005 steps=690 seed=1 size=34M ns_steps=6'")
    add("--again", action="store_true", help="replace the rows of --run that the file has")
    add("--stop-after", type=float, default=math.inf, metavar="SECONDS", help="start no run later than this")
    add("--dry-run", action="store_true", help="check the settings, and list the runs that are known to be missing")
    add("--prepare", action="store_true", help="only make the tokens, which needs no GPU")
    add("--tokens", type=Path, default=Path("out/tokens.pt"), help="the file that keeps them")
    add("--source", type=Path, default=Path(sysconfig.get_path("purelib")), help="the folder of Python files")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--json", type=Path, default=Path("out/time_to_loss.json"))
    return parser


def _corpus_for(run: Run, steps: int, args: argparse.Namespace) -> corpus.Corpus:
    size = SIZES[run.size]
    return corpus.load(args.tokens, args.source, size.tokens(steps), size.tokens(VALIDATION_BATCHES))


def _train(run: Run, tokens: corpus.Corpus, report: Report, device: torch.device) -> None:
    if any(row["size"] == run.size and row["corpus"] != tokens.digest for row in report.rows):
        raise SystemExit(
            f"the runs in {report.path} had other files than those under {tokens.source}, so their losses cannot be "
            "compared with new ones. Install the same packages there, or name another file with --json"
        )
    result = pretraining.train(run, tokens, device)
    report.add(run, result | {"corpus": tokens.digest, "machine": measure.machine(device)})
    milliseconds = 1e3 * result["seconds"] / run.steps
    print(f"{run!s:64} loss {_loss_text(result['loss'])} {result['seconds']:7.2f} s", end="")
    print(f"  {milliseconds:.2f} ms a step" if result["loss"] else "", flush=True)


def main() -> None:
    start, parser = time.perf_counter(), _parser()
    args = parser.parse_args()
    if args.seeds < 1 or (args.shorter and not 0 < round(args.shorter * args.steps) < args.steps):
        parser.error("--seeds must be at least 1, and --shorter must give fewer steps than --steps, or be 0")
    if args.again and not args.run:
        parser.error("--again needs --run, to say which runs to repeat")
    try:
        rates = _parsed_rates(args.rates) if args.rates else RATES
        procedure = Procedure(args.size, args.steps, rates, args.seeds, args.shorter)
        listed = [_parsed_run(text, args.size, args.steps) for text in args.run or ()]
        known = listed or [run for optimizer in rates for run in procedure.tuning(optimizer)]
        for run in [] if args.prepare else known:
            _check(run)
    except (AttributeError, TypeError, ValueError) as error:
        parser.error(str(error))

    most_steps = max(run.steps for run in known)
    if args.prepare:
        tokens = _corpus_for(known[0], most_steps, args)
        print(f"{args.tokens} has {len(tokens.training):,} training tokens, after {time.perf_counter() - start:.1f} s")
        return
    report = Report(args.json)
    missing = (run for run in listed if args.again or not report.find(run)) if listed else procedure.missing(report)
    for run in missing:
        if args.dry_run or time.perf_counter() - start > args.stop_after:
            print(f"to do: {run}")
        else:
            _train(run, _corpus_for(run, most_steps, args), report, torch.device(args.device))
    if not listed and not any(procedure.missing(report)):
        report.summaries[args.size] = summary_of(procedure, report)
        report.save()
        print(*summary_lines(report.summaries[args.size]), sep="\n")


if __name__ == "__main__":
    main()
