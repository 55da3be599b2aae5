"""Whole training steps with the weights on the host, beside resident weights, FSDP2 and RamTorch.

It needs transformers and peft. Every row starts from the same weights and tokens, and each set-up has its own process.
"""

from __future__ import annotations

import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import that looks for a GPU would spoil it for forks

import argparse
import collections
import contextlib
import json
import multiprocessing
import re
import resource
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fusestep
from benchmarks import large, measure
from benchmarks.offloaded_trainers import Fsdp2, Model, RamTorch, Trainer, lora_on_the_weights_of, ours, resume

GUARDS = {"max_grad_spike": 2.0, "skip_nonfinite": "tensor"}
adamw = partial(fusestep.AdamW, lr=large.LR, weight_format="stochastic", state_format="int8")
adafactor = partial(fusestep.AdafactorHF, lr=large.LR, weight_format="stochastic", **large.ADAFACTOR, **GUARDS)
lora_adamw = partial(fusestep.AdamW, lr=3e-4)
Result = dict[str, Any]


class Row(NamedTuple):
    name: str
    make: Callable[[argparse.Namespace], Trainer]
    sequences: int = 4  # in a micro-batch
    micro_batches: int = 1
    options: dict[str, Any] | None = None  # of the trainer's step
    resumes: bool = False
    convert: Callable[[Any, argparse.Namespace], Trainer] | None = None  # does as `make`, from the row before


_resident = partial(ours, shapes="llama8b", make=partial(adamw, **GUARDS), offloaded=False)
_offloaded = partial(ours, shapes="llama8b", make=partial(adamw, offload="state", **GUARDS))
_clipped = partial(ours, shapes="llama8b", make=partial(adamw, offload="all", max_grad_norm=1.0), in_backward=False)
_lora = partial(ours, make=lora_adamw, in_backward=False, lora=True)
_to_lora = partial(lora_on_the_weights_of, shapes="qwen32b", make=lora_adamw)
_fsdp2 = partial(Fsdp2, shapes="llama8b")
SET_UPS = [
    [Row(f"resident 8B, {n}x", _resident, n) for n in (4, 8)],
    [Row("resident 8B LoRA, 4x", partial(_lora, shapes="llama8b", offloaded=False))],
    [Row(f"offloaded 8B, {n}x", _offloaded, n) for n in (1, 4, 8)],
    [Row("offloaded 8B clipped, 4 micro-batches of 1x", _clipped, 1, 4)],
    [Row("offloaded 14B, 4x", partial(_offloaded, shapes="qwen14b"))],
    [
        Row("offloaded 32B AdafactorHF, 4x", partial(ours, shapes="qwen32b", make=adafactor), resumes=True),
        Row("offloaded 32B LoRA, 4x", partial(_lora, shapes="qwen32b"), convert=_to_lora),
    ],
    [
        *(Row(f"FSDP2 8B, {n}x", _fsdp2, n) for n in (4, 8)),
        Row("FSDP2 8B, no clip, 4 micro-batches of 1x", _fsdp2, 1, 4),
        Row("FSDP2 8B, no clip, no sync, 4 micro-batches of 1x", _fsdp2, 1, 4, {"sync": False}),
        Row("FSDP2 8B clipped, 4 micro-batches of 1x", _fsdp2, 1, 4, {"clip": True}),  # its norm takes long on a CPU
    ],
    [Row("RamTorch 8B, 4x", partial(RamTorch, shapes="llama8b"))],
]


def flops_per_token(model: Model, length: int) -> int:
    """Counts the matrix products and causal attention of forward and backward, and nothing that is recomputed."""
    matrices = [param for name, param in model.named_parameters() if param.ndim == 2 and "embed" not in name]
    attention = 6 * model.config.num_hidden_layers * model.config.hidden_size * length
    return attention + sum((6 if param.requires_grad else 4) * param.numel() for param in matrices)


def peaks(device: str) -> Result:
    result = {"host_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 1)}
    if device == "cuda":
        result["gpu_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
        result["allocator_retries"] = torch.cuda.memory_stats()["num_alloc_retries"]  # each one stalls a step
    return result


def busy_times(events: list[dict[str, Any]], phases: set[str]) -> Result:
    """Returns each phase's milliseconds: in all, and for which each stream computed or copied."""
    work = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy")]
    times = collections.defaultdict(collections.Counter)
    for span in (event for event in events if event.get("cat") == "user_annotation" and event["name"] in phases):
        times[span["name"]]["wall"] += span["dur"]
        for event in work:
            overlap = min(event["ts"] + event["dur"], span["ts"] + span["dur"]) - max(event["ts"], span["ts"])
            if overlap > 0:
                kind = "kernels" if event["cat"] == "kernel" else event["name"].split()[1]  # "Memcpy HtoD (...)"
                times[span["name"]][f"{kind} on stream {event['args']['stream']}"] += overlap
    return {name: {key: round(value / 1e3, 1) for key, value in each.items()} for name, each in times.items()}


def profile(step: Callable, device: str) -> Result:
    phases = set()

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        phases.add(name)
        with torch.profiler.record_function(name):
            yield
            if device == "cuda":  # so that a phase's kernels lie inside it; copies go on
                torch.cuda.current_stream().synchronize()

    with torch.profiler.profile() as profiler, phase("whole step"):
        step(phase)
        measure.synchronize(torch.device(device))
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        return busy_times(json.loads(Path(folder, "trace.json").read_text())["traceEvents"], phases)


def time_steps(step: Callable, model: Model, tokens: int, args: argparse.Namespace) -> Result:
    losses, seconds = [], []
    for _ in range(1 + args.steps):
        start = time.perf_counter()
        loss = step()
        measure.synchronize(torch.device(args.device))
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    median = statistics.median(seconds[1:])
    result = {"ms": round(1e3 * median, 1), "each_ms": [round(1e3 * each) for each in seconds], "losses": losses}
    result["tokens_per_s"] = round(tokens / median)
    result["model_tflops"] = round(flops_per_token(model, args.length) * tokens / median / 1e12, 1)
    return result | peaks(args.device)


def run_set_up(rows: list[Row], args: argparse.Namespace, pipe: Connection) -> None:
    start, trainer = time.perf_counter(), None
    torch.use_deterministic_algorithms(args.deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False
    if args.device == "cuda" and not rows[0].name.startswith("resident"):
        large.cap(large.CARD)
    for row in rows:
        if trainer is None:
            trainer = row.make(args)
        elif row.convert:
            trainer = row.convert(trainer, args)
        trainer.restart(args.device)
        shape = (row.micro_batches * row.sequences, args.length + 1)
        tokens = torch.randint(trainer.model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        batches = list(tokens.to(args.device).split(row.sequences))
        step = partial(trainer.step, batches, **(row.options or {}))
        if args.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.reset_accumulated_memory_stats()
        result = {"row": row.name, "micro_batch": [row.sequences, args.length], "micro_batches": row.micro_batches}
        result["set_up_s"] = round(time.perf_counter() - start, 1)
        pipe.send(result | time_steps(step, trainer.model, shape[0] * args.length, args))
        extras = {"profile": partial(profile, step, args.device)} if args.profile else {}
        if row.resumes and not args.no_resume:
            extras["resume"] = partial(resume, trainer, batches, args)
        for name, extra in extras.items():
            try:
                pipe.send({"row": f"{row.name}: {name}", **extra(), **peaks(args.device)})
            except Exception as error:  # the next row can still run
                traceback.print_exc()
                pipe.send({"row": f"{row.name}: {name}", "failed": repr(error)[:300]})
        start = time.perf_counter()
    os._exit(0)  # the kernel frees pinned memory sooner than destructors do


def describe_machine(args: argparse.Namespace, pipe: Connection) -> None:
    link = large.link_rates() if args.device == "cuda" else None
    pipe.send({"row": "machine", **measure.machine(torch.device(args.device)), "link_gb_per_second": link})


def in_a_process(work: Callable, names: list[str], method: str, seconds: float) -> Iterator[Result]:
    """Yields what `work` sends, and then a failure for each of `names` that it did not send."""
    context, deadline = multiprocessing.get_context(method), time.monotonic() + seconds
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(sender,), daemon=True)
    process.start()
    sender.close()
    seen, reason = set(), f"its set-up took over {seconds:g} s"
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            result = receiver.recv()
            seen.add(result["row"])
            yield result
    except EOFError:
        process.join(30)
        reason = f"its process ended with code {process.exitcode}"
    finally:
        process.kill()
        process.join()
    yield from ({"row": name, "failed": reason} for name in names if name not in seen)


def run(args: argparse.Namespace) -> Iterator[Result]:
    for method in ("fork", "spawn"):  # a fork fails if some import has started CUDA
        (machine,) = in_a_process(partial(describe_machine, args), ["machine"], method, args.limit)
        if "failed" not in machine:
            break
    yield machine | {"processes": method, "keep": args.keep, "deterministic": args.deterministic}
    for set_up in SET_UPS:
        if rows := [row for row in set_up if re.search(args.only, row.name)]:
            names = [row.name for row in rows]
            names += [f"{row.name}: resume" for row in rows if row.resumes and not args.no_resume]
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:  # so that a killed process leaves no files
                own = argparse.Namespace(**vars(args) | {"folder": folder})
                yield from in_a_process(partial(run_set_up, rows, own), names, method, args.limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that a row's name must contain")
    parser.add_argument("--json", type=Path, default=Path("out/offloaded.json"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the script")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one that is not")
    parser.add_argument("--keep", type=int, default=0, help="blocks that stay on the GPU, for us and RamTorch")
    parser.add_argument("--profile", action="store_true", help="also the streams' busy times in one more step")
    parser.add_argument("--deterministic", action="store_true", help="slower attention whose gradients repeat exactly")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()), help="on a disk with 66 GB free")
    parser.add_argument("--no-resume", action="store_true", help="do not save and resume the 32B model")
    parser.add_argument("--limit", type=float, default=400, help="seconds after which a set-up is ended")
    args = parser.parse_args()
    if not any(re.search(args.only, row.name) for set_up in SET_UPS for row in set_up):
        parser.error(f"--only matches none of {[row.name for set_up in SET_UPS for row in set_up]}")
    args.length = 16 if args.tiny else large.TOKENS
    if args.deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    for folder in (args.json.parent, args.folder):
        folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for result in run(args):
        lines.append(json.dumps(result))
        print(lines[-1], flush=True)
        args.json.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
