"""Measure real memory on this machine's GPUs, print it beside the plan, and write it as JSON."""

import argparse
import json
import os
import signal
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from grpo_launch.units import GIB

from .cases import all_cases, describe, survey
from .runner import run_cases

FORMAT_VERSION = 1
_NO_GPU_STATUS = 2
_LOG_LINES_SHOWN = 15
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # Everything runs on this machine, which may have no other interface.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's
    "PYTHONUNBUFFERED": "1",
}


def lines_for(result):
    title = " ".join(filter(None, [result.case, result.setting.get("model")]))
    took = "" if result.status == "skipped" else f" in {result.seconds:.0f} s"
    yield f"{title}: {result.status}{took}{result.reason and ', '}{result.reason}"
    for figure in result.figures:
        planned, measured = (_quantity(value, figure.unit) for value in (figure.planned, figure.measured))
        error = f"{(figure.planned - figure.measured) / figure.measured:+.1%}" if figure.measured else ""
        yield _row(figure.name, planned, measured, error)


def _row(name, planned, measured, error):
    return f"  {name:<16}{planned:>18}{measured:>18}{error:>10}".rstrip()


def _quantity(value, unit):
    if value is None:
        return "not measured"
    return f"{value / GIB:,.2f} GiB" if unit == "bytes" else f"{value:,} {unit}"


def _parser(names):
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("outputs/gpu-check.json"), help="the log goes beside it (%(default)s)")
    add("--only", nargs="+", choices=names, default=names, metavar="CASE", help=f"of {', '.join(names)}")
    add("--seconds", type=float, default=450, help="for all cases together (%(default)s)")
    add("--case-seconds", type=float, default=180, help="for any one case (%(default)s)")
    add("--tiny", action="store_true", help="use a two-layer model, to try the check itself")
    add("--ignore", action="append", default=[], metavar="CODE", help="as for grpo-launch")
    return parser


def _enter(scratch):
    """Work in `scratch`, and leave nothing in the user's caches."""
    caches = {"HF_DATASETS_CACHE": str(scratch / "datasets"), "VLLM_CACHE_ROOT": str(scratch / "vllm-cache")}
    for name, value in {**_ENVIRONMENT, **caches}.items():
        os.environ.setdefault(name, value)
    search_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in search_path)
    os.chdir(scratch)


def _measure(arguments, gpus, machine, output, log):
    cases = {case.name: case for case in all_cases(gpus, machine, tiny=arguments.tiny, ignore=arguments.ignore)}
    chosen = [cases[name] for name in dict.fromkeys(arguments.only)]
    report = {"format_version": FORMAT_VERSION, "machine": describe(gpus, machine), "cases": []}
    print(_row("", "planned", "measured", "error"), flush=True)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpu-check-")))
        stack.callback(os.chdir, Path.cwd())
        _enter(scratch)
        if machine:
            from grpo_launch.system.nvml import held_open

            stack.enter_context(held_open())
        for result, text in run_cases(chosen, scratch, arguments.seconds, arguments.case_seconds):
            report["cases"].append(asdict(result))
            output.write_text(json.dumps(report, indent=1) + "\n")
            print(f"===== {result.case}\n{text}", file=log, flush=True)
            tail = text.splitlines()[-_LOG_LINES_SHOWN:] if result.status == "failed" else []
            print(*lines_for(result), *(f"  | {line}" for line in tail), sep="\n", flush=True)
    return Counter(case["status"] for case in report["cases"])


def main():
    gpus, machine = survey()
    parser = _parser([case.name for case in all_cases(gpus, machine)])
    arguments = parser.parse_args()
    if not gpus.count:
        reason = f" ({gpus.problem})" if gpus.problem else ""
        parser.exit(_NO_GPU_STATUS, f"No NVIDIA GPU was found{reason}, so nothing was measured.\n")
    output = arguments.output.absolute()
    log_path = output.with_name(f"{output.name.removesuffix('.json')}.log")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text("")
        log = log_path.open("w", encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot write {error.filename}: {error.strerror}. Name another file with --output.")
    with log:
        counts = _measure(arguments, gpus, machine, output, log)
    print(f"\n{counts['measured']} measured, {counts['failed']} failed, {counts['skipped']} skipped.")
    print(f"Figures: {output}\nLog: {log_path}")
    return 0 if counts["measured"] and not counts["failed"] else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the weights are removed
    try:
        sys.exit(main())
    except KeyboardInterrupt:  # the reaper ends the case, and the report holds those before it
        sys.exit(128 + signal.SIGINT)
