from dataclasses import replace

import pytest

from grpo_launch.checks import deepspeed_file, launch_files, ports, server, strategy
from grpo_launch.checks.registry import CheckContext
from grpo_launch.config.deepspeed import deepspeed_sharding
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.text import Document
from grpo_launch.facts import Facts
from grpo_launch.facts.machine import Host
from grpo_launch.findings import Severity, Skipped
from tests.builders import codes_of, findings_of, make_job, make_machine, make_stack
from tests.reading import enter_project, plan_of, read, write, write_accelerate

CHECKS = (
    deepspeed_file.deepspeed_stage,
    deepspeed_file.deepspeed_values,
    launch_files.accelerate_conflicts,
    launch_files.accelerate_keys,
    launch_files.command_parts_not_read,
    launch_files.one_strategy,
    ports.ports_are_free,
    launch_files.ranks_can_be_started,
    server.server_arguments,
    strategy.strategy_can_run,
)
JSON = {"gradient_accumulation_steps": "auto", "zero_optimization": {"stage": 2}}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)
    write("d.json", JSON)
    write_accelerate(deepspeed_config={"deepspeed_config_file": "d.json"})


def outcomes(job, listening=frozenset({7})):
    plan = plan_of(job, machine=replace(make_machine(4), host=Host(listening_ports=listening)))
    return [outcome for check in CHECKS for outcome in check(CheckContext(plan.job, plan.facts, plan.placement))]


def only_finding(job):
    (finding,) = findings_of(outcomes(job))
    return finding


@pytest.mark.parametrize(
    "line",
    [
        "r.yaml",
        "r.yaml --config_file a.yaml --mixed_precision bf16 --main_process_port 8",
        "r.yaml --config_file a.yaml --deepspeed d.json",
        *(f"r.yaml --config_file configs/{name}.yaml" for name in ("ddp", "zero2", "zero3", "zero3_offload", "fsdp2")),
        "r.yaml --launch.strategy zero1 --launch.offload optimizer",
        "r.yaml --use_cpu --num_processes 2",
        "r.yaml --vllm_mode server --vllm_server_port 8 --launch.server.swap_space 1",
        "r.yaml --num_machines 2 --machine_rank 1 --main_process_port 7",
        "--multi_gpu --config_file configs/ddp.yaml train.py --config r.yaml",
        "-- torchrun --nnodes 2 --rdzv_backend c10d --rdzv_endpoint head:7 train.py --config r.yaml",
        "-- deepspeed --num_gpus 2 train.py --config r.yaml --deepspeed d.json",
    ],
)
def test_a_healthy_launch_is_quiet(line):
    assert outcomes(read(line)) == []


@pytest.mark.parametrize(
    ("line", "code", "severity"),
    [
        ("--multi_gpu --config_file a.yaml train.py --config r.yaml", "strategy-overruled", Severity.WARNING),
        ("r.yaml --config_file configs/fsdp2.yaml --deepspeed d.json", "strategy-overruled", Severity.WARNING),
        ("r.yaml --deepspeed d.json --fsdp", "strategy-overruled", Severity.WARNING),
        ("--launch.num_processes 2 -- python train.py", "launcher-fixes-ranks", Severity.ERROR),
        ("r.yaml --main_process_port 7", "port-in-use", Severity.WARNING),
        ("r.yaml --main_process_port 7 --num_machines 2", "port-in-use", Severity.ERROR),
        ("-- torchrun --master_port 7 train.py", "port-in-use", Severity.ERROR),
        ("r.yaml --vllm_mode server --vllm_server_port 7", "port-in-use", Severity.ERROR),
        ("r.yaml --vllm_mode server --vllm_group_port 7", "port-in-use", Severity.ERROR),
        ("r.yaml --vllm_mode server --launch.server.host 0.0.0.0", "server-argument-unsupported", Severity.WARNING),
        ("r.yaml --config_file a.yaml --mixed_precision bf16 --bf16 false", "deepspeed-disagrees", Severity.ERROR),
    ],
)
def test_a_fault_is_found(line, code, severity):
    finding = only_finding(read(line))
    assert (finding.code, finding.severity, finding.correction) == (code, severity, None)


@pytest.mark.parametrize(
    ("line", "code", "name"),
    [
        ("r.yaml --use_cpu --config_file a.yaml", "sharding-on-cpu", "ddp"),
        ("r.yaml --launch.offload optimizer", "offload-unsupported", "zero2"),
        ("r.yaml --launch.strategy zero2 --launch.offload all", "offload-unsupported", "zero3"),
    ],
)
def test_a_strategy_that_cannot_run_is_corrected(line, code, name):
    job = read(line)
    finding = only_finding(job)
    corrected = job.changed(finding.correction)
    assert (finding.code, corrected.launch.strategy, outcomes(corrected)) == (code, name, [])


def test_a_literal_that_disagrees_names_both_values_and_is_only_suggested_away():
    write("d.json", {**JSON, "gradient_accumulation_steps": 2})
    job = read("r.yaml --config_file a.yaml")
    finding = only_finding(job)
    assert "is 2, but the recipe's gradient_accumulation_steps is 4" in finding.message
    assert (str(finding.place), finding.correction) == ("d.json:2", None)
    assert outcomes(job.changed(finding.suggestion)) == []


def test_a_missing_accumulation_key_is_corrected():
    write("d.json", {"zero_optimization": {"stage": 2}})
    job = read("r.yaml --config_file a.yaml")
    assert outcomes(job.changed(only_finding(job).correction)) == []


@pytest.mark.parametrize(
    ("zero", "code"),
    [({"stage": 3}, "zero3-saves-no-weights"), ({"stage": 2, "offload_optimiser": {}}, "misspelt-deepspeed-key")],
)
def test_faults_in_zero_optimization(zero, code):
    write("d.json", {**JSON, "zero_optimization": {**zero, "a_future_key": 1}})
    assert only_finding(read("r.yaml --deepspeed d.json")).code == code


@pytest.mark.parametrize(
    ("keys", "helps"),
    [
        ({"num_machine": 1}, "Did you mean num_machines?"),
        ({"zero_stage": 3}, "Indent it under deepspeed_config."),
        ({"deepspeed_config": {"zero_stag": 3, "anything_else": 1}}, "Did you mean zero_stage?"),
    ],
)
def test_an_unknown_accelerate_key(keys, helps):
    write_accelerate(**keys)
    finding = only_finding(read("r.yaml --config_file a.yaml"))
    assert (finding.code, finding.help, finding.place.source) == ("unknown-accelerate-key", helps, "a.yaml")


@pytest.mark.parametrize(("stage", "is_corrected"), [(2, True), (3, False)])
def test_keys_beside_a_deepspeed_json_are_corrected_only_if_the_stage_is_not_in_dispute(stage, is_corrected):
    write_accelerate(mixed_precision="bf16", deepspeed_config={"deepspeed_config_file": "d.json", "zero_stage": stage})
    job = read("r.yaml --config_file a.yaml")
    finding = only_finding(job)
    assert "zero_stage, mixed_precision" in finding.message
    assert finding.code == "accelerate-conflict"
    assert bool(finding.correction) == is_corrected
    assert outcomes(read("r.yaml --config_file a.yaml --launch.strategy zero2")) == []


def test_an_argument_that_an_old_server_lacks():
    line = "r.yaml --vllm_mode server --launch.server.max_model_len 64"
    assert outcomes(read(line, trl="0.18.2")) == []
    assert codes_of(outcomes(read(f"{line} --launch.server.max_num_seqs 8", trl="0.18.2"))) == [
        "server-argument-unsupported"
    ]


def test_what_cannot_be_checked_is_skipped():
    write_accelerate(parallelism_config={"parallelism_config_sp_size": 2})
    for line in ("r.yaml --main_process_port 7", "r.yaml --config_file a.yaml", "-- deepspeed -e localhost:0 train.py"):
        assert [type(outcome) for outcome in outcomes(read(line), listening=None)] == [Skipped]


@pytest.mark.parametrize(
    ("trl", "beta", "more", "severities"),
    [
        ("1.9.0", 0.04, {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}, [Severity.ERROR]),
        ("1.9.0", 0.04, {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}, [Severity.ERROR]),
        ("1.9.0", 0.04, {}, [Severity.WARNING]),
        ("1.9.0", 0.0, {}, []),
        ("1.9.1", 0.04, {}, []),
    ],
)
def test_an_optimizer_that_the_reference_model_would_get_too(trl, beta, more, severities):
    sharding = deepspeed_sharding(Document({**JSON, "optimizer": {"type": "AdamW"}, **more}), None)
    job = replace(make_job(make_stack(trl=trl), beta=beta), launcher_config=LauncherConfig(sharding=sharding))
    findings = list(deepspeed_file.frozen_models_get_no_optimizer(CheckContext(job, Facts(make_machine()))))
    assert [(each.code, each.severity) for each in findings] == [("frozen-model-optimizer", one) for one in severities]


@pytest.mark.parametrize(
    ("config", "codes"),
    [
        ({"train_batch_size": "auto", "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}, []),
        (
            {"train_batch_size": "auto", "zero_optimization": {"stage": 2, "sub_group_size": "auto"}},
            ["bad-launch-setting"],
        ),
        (JSON, ["deepspeed-disagrees"]),
    ],
)
def test_a_json_that_cannot_be_filled_in(config, codes):
    job = replace(make_job(), launcher_config=LauncherConfig(sharding=deepspeed_sharding(Document(config), None)))
    assert codes_of(deepspeed_file.deepspeed_can_be_filled_in(CheckContext(job, Facts(make_machine())))) == codes
