"""Runs the benchmarks, each in a process of its own, and then writes their tables. A stopped run resumes."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.record import Inputs, Record, current_environment
from benchmarks.suite import NAMES
from kvfold.cli.output import note

INPUTS = {
    "text": "the test set of WikiText-2",
    "questions": "Lost in the Middle's nq-open-oracle.jsonl.gz",
    "trace": "Mooncake's conversation_trace.jsonl",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; all by default")
    for name, meaning in INPUTS.items():
        parser.add_argument(f"--{name}", type=Path, required=True, help=meaning)
    parser.add_argument("--in-process", action="store_true", help="for a profiler; it writes no tables")
    arguments = parser.parse_args()
    paths = {name: getattr(arguments, name) for name in INPUTS}
    for name in (name for name, path in paths.items() if not path.is_file()):
        parser.error(f"--{name}, or {name.upper()}= for make, must be a file: {INPUTS[name]}")
    for name in set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {name!r}")
    environment, failed = current_environment(inputs := Inputs(**paths)), []
    for name in arguments.names or NAMES:
        if (record := Record(name, environment)).is_complete:
            continue
        if arguments.in_process:
            with torch.no_grad():
                importlib.import_module(f"benchmarks.suite.{name}").measure(record, inputs)
            record.complete()
            continue
        note(f"Measuring {name}")
        options = [f"--{option}={path}" for option, path in paths.items()]
        if subprocess.run([sys.executable, "-m", "benchmarks", name, "--in-process", *options]).returncode:
            failed.append(name)
    if failed:
        raise SystemExit(f"These have failed, and go on from there in the next run: {', '.join(failed)}.")
    if not arguments.in_process:
        report.main()


main()
