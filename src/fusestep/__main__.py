"""With no command: prints versions, and checks each back end against torch.optim. Put the output in a bug report."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import fusestep
from fusestep.checkpoints.convert import convert
from fusestep.fit_command import print_fit
from fusestep.self_check import self_check


def main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(prog="python -m fusestep", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    about = "rewrite a saved optimizer with plain fp32 state, which torch.optim loads"
    converter = commands.add_parser("convert", help=about, description=about)
    converter.add_argument("source", metavar="IN", type=Path, help="a file from torch.save, such as optimizer.pt")
    converter.add_argument("target", metavar="OUT", type=Path, help="another file")
    about = "print the GPU and host bytes that each way of training a model takes, from its config alone"
    fitter = commands.add_parser("fit", help=about, description=about)
    fitter.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    args = parser.parse_args(arguments)
    if args.command is None:
        return self_check()
    if args.command == "fit":
        return print_fit(args.model)
    rules = [each._rule for each in vars(fusestep).values() if hasattr(each, "_rule")]
    try:
        left_out = convert(args.source, args.target, rules)
    except (MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        print(f"cannot convert {args.source} to {args.target}: {cause}", file=sys.stderr)
        return 1
    print(f"wrote {args.target}, without {', '.join(sorted(left_out))}" if left_out else f"wrote {args.target}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
