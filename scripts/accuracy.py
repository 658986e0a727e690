"""Print the memory plan beside every oracle: python -m scripts.accuracy --help. It needs the training stack."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean

from grpo_launch.upstream.trainers import TRAINERS
from tests.conftest import STACK_2025
from tests.oracles import (
    adapters,
    deepspeed_states,
    engine_logs,
    kv_cache,
    parameters,
    rehearsed,
    trainer_runs,
    trainer_trace,
)
from tests.oracles.trainer_draw import TEXT_MODELS, draw, draw_with_images, draw_with_tools
from tests.oracles.trainer_settings import FULL_LOGITS, FUSED_HEAD

# Each takes a scratch folder, and returns rows of (name, planned, reference).
ORACLES = {
    "Parameters, against transformers": lambda folder: parameters.rows(),
    "Trainable parameters, against PEFT": lambda folder: adapters.rows(),
    "KV cache, against vLLM's functions": lambda folder: kv_cache.rows(),
    "vLLM's weights and pool, against logs from GPUs": lambda folder: engine_logs.rows(),
    "Trainer peak, fused head, against a trace": lambda folder: trainer_trace.rows(folder, FUSED_HEAD),
    "Trainer peak, full logits, against a trace": lambda folder: trainer_trace.rows(folder, FULL_LOGITS, STACK_2025),
    "Model states, against two DeepSpeed ranks": deepspeed_states.rows,
    "Trainer peak, against GRPO runs on GPUs": lambda folder: trainer_runs.grpo_rows(),
    "Model states, against SFT runs on GPUs": lambda folder: trainer_runs.state_rows(),
}


def drawn_rows(folder, seed, count, overlays, trainer, draw, rehearses):
    """A setting that the trainer itself cannot run is named, and left out."""
    rows = []
    for index, overlay in enumerate(overlays):
        settings = draw(seed, count, trainer_trace.installed_stack(overlay).training_with(trainer))
        measure = rehearsed.rehearsals if rehearses else partial(trainer_trace.traces, overlay=overlay)
        for trace in measure(folder / str(index), settings):
            if trace.traced:
                rows.append(trace.row)
            else:
                print(f"  did not run: {trace.name}\n    {trace.failure.strip().rpartition(chr(10))[2]}")
    return rows


def draw_of(arguments):
    if arguments.images:
        return draw_with_images
    if arguments.tools:
        return draw_with_tools
    return partial(draw, models=TEXT_MODELS) if arguments.rehearse else draw


def error_of(planned, reference):
    return (planned - reference) / max(reference, 1)


def print_rows(title, rows, *, exact_too):
    print(f"\n{title}")
    shown = [row for row in rows if exact_too or row[1] != row[2]]
    for name, planned, reference in shown:
        print(f"  {name:<62} {planned:>18,} {reference:>18,} {error_of(planned, reference):>+8.2%}")
    if len(shown) < len(rows):
        print(f"  {len(rows) - len(shown)} rows are exact")
    sys.stdout.flush()


def print_summary(rows_by_oracle):
    print("\n| Oracle | Rows | Mean error | Most under | Most over |\n|---|---|---|---|---|")
    for title, rows in rows_by_oracle.items():
        if not rows:
            continue
        errors = [error_of(planned, reference) for _, planned, reference in rows]
        figures = (mean(map(abs, errors)), max(0, -min(errors)), max(0, *errors))
        print(f"| {title} | {len(rows)} | {' | '.join(f'{figure:.2%}' for figure in figures)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="also list the rows that are exact")
    parser.add_argument("--seed", type=int, help="instead of the fixed oracles, trace settings drawn with this seed")
    parser.add_argument("--count", type=int, default=3, help="settings to draw for each release (default: 3)")
    parser.add_argument(
        "--overlays",
        type=lambda path: Path(path).resolve(),
        nargs="+",
        default=[None, STACK_2025],
        metavar="FOLDER",
        help="releases to draw for, each made with `pip install --no-deps --target FOLDER` (default: the tests' two)",
    )
    newest = parser.add_argument_group("on the newest release")
    newest.add_argument("--rehearse", action="store_true", help="count with a rehearsal, in place of a trace")
    kinds = newest.add_mutually_exclusive_group()
    kinds.add_argument("--images", action="store_true", help="draw vision models with images")
    kinds.add_argument(
        "--tools", action="store_true", help="draw runs with a tool or an environment, and rehearse them"
    )
    trainers = {trainer.name: trainer for trainer in TRAINERS}
    parser.add_argument("--trainer", choices=trainers, default=TRAINERS[0].name, help="whose settings to draw")
    arguments = parser.parse_args()
    rehearses = arguments.rehearse or arguments.tools
    drawn = partial(
        drawn_rows,
        seed=arguments.seed,
        count=arguments.count,
        overlays=[None] if arguments.images or rehearses else arguments.overlays,
        trainer=trainers[arguments.trainer],
        draw=draw_of(arguments),
        rehearses=rehearses,
    )
    oracles = ORACLES if arguments.seed is None else {"Trainer peak, drawn settings, against a count": drawn}
    print(f"  {'':<62} {'planned':>18} {'reference':>18} {'error':>8}")
    rows_by_oracle = {}
    for title, oracle in oracles.items():
        with tempfile.TemporaryDirectory() as folder:
            rows_by_oracle[title] = oracle(Path(folder))
        print_rows(title, rows_by_oracle[title], exact_too=arguments.all)
    print_summary(rows_by_oracle)


if __name__ == "__main__":
    main()
