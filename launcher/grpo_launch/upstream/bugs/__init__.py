"""What releases got wrong, and later fixed or rejected. The planner, `explain` and docs/bugs.md all read this table.

To add a bug, add one `Bug` to the module for its subject, and run `make findings`. A source such as "#3634" is a pull
request of TRL's; a name is a function whose code differs between the last release with the bug and the next.
"""

from grpo_launch.upstream.bugs import engine, generation, liger, loss, setup, sharding

SUBJECTS = {
    "The loss": loss.BUGS,
    "Liger's fused loss": liger.BUGS,
    "vLLM": engine.BUGS,
    "Prompts, generation and rewards": generation.BUGS,
    "Sharding and adapters": sharding.BUGS,
    "Loading, evaluating and resuming": setup.BUGS,
}
BUGS = tuple(bug for bugs in SUBJECTS.values() for bug in bugs)
