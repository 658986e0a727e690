"""Tools and environments against the chat template, the prompts, the release and the engine's length."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.conversations import has_later_turns, results_are_unbounded
from grpo_launch.estimate.memory.lengths import context_tokens
from grpo_launch.facts.tools import Culprit
from grpo_launch.findings import WAITS_FOR_THE_TRAINER, Dependency, Finding, Rule, Severity, Skipped
from grpo_launch.upstream import transformers, trl

TEMPLATE_CANNOT_CALL_TOOLS = Rule(
    "template-cannot-call-tools",
    Severity.ERROR,
    cause="With tools, TRL needs a chat template that renders calls and results, that only appends to earlier turns, "
    "and whose responses it can parse.",
    fix="Use a model whose template TRL knows, such as Qwen3's, or give the tokenizer such a template.",
)
UNUSABLE_TOOL = Rule(
    "unusable-tool",
    Severity.ERROR,
    cause="A tool's schema is made from its signature and docstring, and every public method of an environment is a "
    "tool.",
    fix="Give it type hints and a docstring with every argument under Args:. Start a helper method's name with _.",
    depends_on=(Dependency.DATA,),
)
UNUSABLE_ENVIRONMENT = Rule(
    "unusable-environment",
    Severity.ERROR,
    cause="TRL calls an environment's reset with every column of the row by keyword, and appends what it returns to "
    "the prompt.",
    fix="Define reset(self, **kwargs), and return text or None from it.",
    depends_on=(Dependency.DATA,),
)
TOOLS_CANNOT_RUN = Rule(
    "tools-cannot-run",
    Severity.ERROR,
    cause="TRL's tool loop needs prompts that are chats, a max_completion_length, and a transformers that parses "
    "responses.",
    fix="The message names what is missing.",
    depends_on=(Dependency.SETTINGS, Dependency.DATA),
)
TOOL_RESULT_OVERFLOWS = Rule(
    "tool-result-overflows",
    Severity.WARNING,
    cause="Older releases of TRL send a tool's result to vLLM however long it is. Past vLLM's length, a server rejects "
    "it, and beside a colocated engine its start is trained on as if the model had written it.",
    fix=f"Shorten results in the tool, or use trl {trl.DROPS_RESULTS_PAST_THE_COMPLETION.since} or later.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)

_RULES = {
    Culprit.TEMPLATE: TEMPLATE_CANNOT_CALL_TOOLS,
    Culprit.TOOL: UNUSABLE_TOOL,
    Culprit.ENVIRONMENT: UNUSABLE_ENVIRONMENT,
}


def environment_supplies_prompts(job: Job) -> bool:
    return job.script.rollouts.has_environment and job.stack.has(trl.ENVIRONMENT_SUPPLIES_THE_PROMPT)


@check
def tools_are_usable(context: CheckContext) -> Iterator[Outcome]:
    script = context.job.script
    if script.rollouts.calls_tools and not script.has_built_its_trainer:
        yield Skipped("tools and the chat template", WAITS_FOR_THE_TRAINER)
    for fault in context.facts.text.tool_use.faults:
        yield _RULES[fault.culprit].found(fault.message, place=fault.place)


@check
def tool_loop_can_run(context: CheckContext) -> Iterator[Finding]:
    job, data = context.job, context.facts.text.data
    given = job.script.rollouts
    if not given.calls_tools:
        return
    needed = transformers.METHODS_CAN_BE_TOOLS if given.has_environment else transformers.TOOLS_CAN_BE_PARSED
    if "transformers" in job.stack.stated and not job.stack.has(needed):
        what = "an environment" if given.has_environment else "tools"
        message = f"TRL refuses {what} beside {job.stack.label('transformers')}"
        yield TOOLS_CANNOT_RUN.found(message, help=f"Upgrade: pip install 'transformers>={needed.since}'")
    if not (given.has_tools or given.tool_names):  # an environment may have none
        return
    if has_later_turns(job) and job.settings.max_completion_length is None:
        yield TOOLS_CANNOT_RUN.found(
            "max_completion_length is None, which TRL compares a conversation with at the first tool call",
            help="Set it to the tokens that all turns and results may take together.",
            keys=["max_completion_length"],
        )
    # The dataset that a recipe names may not be what the script gives its trainer.
    if job.script.has_built_its_trainer and data and any(split.text_prompts for split in data.splits):
        yield TOOLS_CANNOT_RUN.found(
            "the prompts are plain text, but TRL shows tools and finds their calls only in chats",
            help='Write each prompt as [{"role": "user", "content": ...}].',
        )


@check
def results_fit_the_engine(context: CheckContext) -> Iterator[Finding]:
    job, model = context.job, context.facts.model
    if not (job.engine and model and results_are_unbounded(job)):
        return
    length = job.engine.arguments.max_model_len
    if length and length < (context_tokens(job, model) or 0):
        is_served = job.engine.mode is EngineMode.SERVER
        fate = "ends the run" if is_served else "is trained on as if the model had written it"
        yield TOOL_RESULT_OVERFLOWS.found(
            f"on {job.stack.label('trl')}, a tool's result that takes a conversation past {length:,} tokens {fate}",
            keys=list(filter(None, [job.engine.length_key])),
        )
