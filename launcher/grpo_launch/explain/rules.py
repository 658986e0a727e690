"""The failures that only a log can show. The others are declared beside their checks."""

from grpo_launch.findings import Rule, Severity

UNKNOWN_FAILURE = Rule(
    "unknown-failure",
    Severity.ERROR,
    cause="The run failed, and the cause is not one that `explain` knows.",
    fix="Start from the line shown: what the other ranks and the launcher print after it follows from it.",
)
NO_FAILURE_SHOWN = Rule(
    "no-failure-shown",
    Severity.NOTE,
    cause="The log shows neither a failure nor the end of training.",
    fix="If the run has ended, it was killed from outside, or its standard error went elsewhere. "
    "See `dmesg -T` or `sacct`, and the logs of the other machines.",
)
KILLED = Rule(
    "killed",
    Severity.ERROR,
    cause="A signal from outside ended the run: a user, a time limit or a pre-emption.",
    fix="Continue from the last checkpoint with `grpo-launch RECIPE --resume`.",
)
NATIVE_CRASH = Rule(
    "native-crash",
    Severity.ERROR,
    cause="Compiled code crashed, most often an extension that was built for another torch or CUDA.",
    fix="Run `grpo-launch doctor`, then run again with PYTHONFAULTHANDLER=1 and CUDA_LAUNCH_BLOCKING=1 to see where.",
)
COLLECTIVE_TIMEOUT = Rule(
    "collective-timeout",
    Severity.ERROR,
    cause="Ranks gave up waiting for one that was stuck, dead or much slower, as with a reward function that blocks.",
    fix="Look at the rank that did not report the timeout. If it was only slow, raise ddp_timeout. "
    "Under grpo-launch, launch.hang_timeout names the rank and saves its stack.",
)
NCCL_FAILURE = Rule(
    "nccl-failure",
    Severity.ERROR,
    cause="NCCL could not connect the GPUs.",
    fix="Run again with NCCL_DEBUG=INFO. On one machine try NCCL_P2P_DISABLE=1; on several set NCCL_SOCKET_IFNAME.",
)
RENDEZVOUS_FAILED = Rule(
    "rendezvous-failed",
    Severity.ERROR,
    cause="A process could not reach the others to form its group.",
    fix="Check that every machine started with the same address, port and rank count, and that the port is open.",
)
SHARED_GPU = Rule(
    "shared-gpu",
    Severity.ERROR,
    cause="Two processes of one NCCL group were given the same GPU.",
    fix="Start no more ranks than there are GPUs, and give a vLLM server its own through CUDA_VISIBLE_DEVICES.",
)
STALE_SERVER_GROUP = Rule(
    "stale-server-group",
    Severity.ERROR,
    cause="The vLLM server is still joined to a trainer that has ended.",
    fix="Restart the server, or let grpo-launch start one for each run.",
)
GPU_FAULT = Rule(
    "gpu-fault",
    Severity.ERROR,
    cause="A GPU or its link reported a hardware error.",
    fix="Look for Xid in `dmesg -T`, take that GPU or machine out, and resume.",
)
WEIGHTS_DO_NOT_MATCH = Rule(
    "weights-do-not-match",
    Severity.ERROR,
    cause="Weights of one shape were loaded into a model of another: a resized embedding, or another model.",
    fix="Give the trainer and vLLM the same checkpoint. After adding tokens, save the resized model and start from it.",
)
TRAINER_SEES_SEVERAL_GPUS = Rule(
    "trainer-sees-several-gpus",
    Severity.ERROR,
    cause="One process spread over several GPUs, through DataParallel or a device_map, which GRPO does not support.",
    fix="Start one process for each GPU, as grpo-launch does, or leave one visible; and drop device_map.",
)
WEIGHTS_LEFT_SHARDED = Rule(
    "weights-left-sharded",
    Severity.ERROR,
    cause="ZeRO-3 or FSDP sharded a model that nothing gathers: a reward model, one that a reward function loads, or "
    "the policy as an old TRL generates.",
    fix="Use launch.strategy: zero2 or a later TRL. Run a reward function's own model in another process.",
)
SLEEP_CRASHED = Rule(
    "sleep-crashed",
    Severity.ERROR,
    cause="vLLM's allocator failed as the engine slept or woke. It needs a driver and platform with CUDA's virtual "
    "memory, and a GPU on which nothing else grows meanwhile.",
    fix="Set vllm_enable_sleep_mode: false, and plan again for the memory that this takes.",
)
BAD_REWARDS = Rule(
    "bad-rewards",
    Severity.ERROR,
    cause="A reward function did not return one number, or None, for each completion.",
    fix="Return a list as long as `completions`.",
)
REWARD_FAILED = Rule(
    "reward-failed",
    Severity.ERROR,
    cause="A reward function raised an exception, which ends the run.",
    fix="Make it handle every completion, empty and malformed ones too; it may return None for one it cannot score.",
)
COMPLETIONS_MISCOUNTED = Rule(
    "completions-miscounted",
    Severity.ERROR,
    cause="The prompts, completions and rewards of a batch differ in number.",
    fix="A rollout_func or a subclass must return as many completions as this release of TRL expects, in every field. "
    "Print len(prompts) there: some releases and modes repeat each prompt num_generations times, and some do not.",
)
TRAINER_FAILED = Rule(
    "trainer-failed",
    Severity.ERROR,
    cause="An exception's message is not a known one, but the part of the trainer that raised it narrows the cause.",
    fix="The finding names that part, and what most often fails there.",
)
