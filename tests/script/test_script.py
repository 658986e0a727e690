from pathlib import Path
from textwrap import dedent

import pytest

from grpo_launch.config.job import Job
from grpo_launch.config.script import Script
from grpo_launch.errors import InputError
from grpo_launch.findings import Dependency
from grpo_launch.script import examine_script
from grpo_launch.upstream.keys import keys_for
from tests.builders import make_stack

PLAIN = """\
from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser, get_peft_config

def main(data_args, config, model_args):
    config.model_init_kwargs = dict(dtype=model_args.dtype, attn_implementation=model_args.attn_implementation)
    pass
    GRPOTrainer(model=model_args.model_name_or_path, args=config, peft_config=get_peft_config(model_args)).train()

if __name__ == "__main__":
    parser = TrlParser((ScriptArguments, GRPOConfig, ModelConfig))
    main(*parser.parse_args_and_config())
"""
THE_MODEL = {Dependency.MODEL, Dependency.TOKENIZER}
CONFIGS = """\
from dataclasses import dataclass, field
from typing import Literal, Optional
import trl
raise SystemExit("imported")

@dataclass
class GRPOConfig(trl.GRPOConfig):
    system_prompt: Optional[str] = field(default=None, metadata={"help": "Put first. Always."})
    benchmarks: "list[str]" = field(default_factory=lambda: ["math"])
    scoring: Literal["sum", "mean"] = "sum"
    beta: float = 0.5
    derived: int = field(init=False)
"""


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(dedent(text))


def examine(text, name="train.py", **versions):
    write({name: text})
    return examine_script(Script(name, is_module=False), make_stack(**versions), installed=False)


def test_a_plain_script_overrides_only_its_data():
    script = examine(PLAIN)
    assert set(script.overrides) == {Dependency.DATA}
    assert script.keys_are_complete
    assert script.takes_config
    assert script.takes_flags
    assert script.assigns == {"model_init_kwargs"}
    assert script.ignores == {"load_in_4bit", "load_in_8bit"}
    assert keys_for(make_stack()).keys() - script.keys.keys() >= {"reward_funcs", "datasets"}


@pytest.mark.parametrize(
    ("name", "import_line", "files"),
    [
        ("train.py", "from configs import GRPOConfig", {"configs.py": CONFIGS}),
        ("train.py", "from configs import *", {"configs.py": CONFIGS}),
        ("train.py", "import configs as c; GRPOConfig = c.GRPOConfig", {"configs.py": CONFIGS}),
        ("src/r1/grpo.py", "from r1.configs import GRPOConfig", {"src/r1/configs.py": CONFIGS}),
        ("r1/grpo.py", "from .configs import GRPOConfig", {"r1/configs.py": CONFIGS}),
        (
            "scripts/train.py",
            "from r1 import GRPOConfig",
            {"src/r1/__init__.py": "from .inner.configs import GRPOConfig", "src/r1/inner/configs.py": CONFIGS},
        ),
        (
            "train.py",
            CONFIGS.replace("trl.GRPOConfig", "Base").replace("import trl", "from trl import GRPOConfig as Base"),
            {},
        ),
    ],
)
def test_keys_are_learned_from_the_project_s_dataclasses(name, import_line, files):
    write(files)
    script = examine(f"{import_line}\n{PLAIN.replace('import GRPOConfig, ', 'import ')}", name)
    assert script.keys_are_complete
    assert set(script.overrides) == {Dependency.DATA}
    assert script.keys["system_prompt"].help == "Put first."
    assert script.keys["benchmarks"].default == ["math"]
    assert script.keys["scoring"].choices == ("sum", "mean")
    assert script.keys["beta"].default == 0.5
    assert "learning_rate" in script.keys
    assert "derived" not in script.keys


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("from trl import GRPOConfig, ", "from elsewhere import GRPOConfig\nfrom trl import "),
        ("    main(*", "    parser.add_argument('--extra')\n    main(*"),
        ("TrlParser((ScriptArguments, GRPOConfig, ModelConfig))", "TrlParser(choose())"),
        (
            "main(*parser.parse_args_and_config())",
            "*a, rest = parser.parse_args_and_config(return_remaining_strings=True)",
        ),
    ],
)
def test_keys_are_incomplete_where_the_source_cannot_be_followed(old, new):
    script = examine(PLAIN.replace(old, new))
    assert not script.keys_are_complete
    assert "learning_rate" in script.keys


@pytest.mark.parametrize(
    ("old", "new", "overrides"),
    [
        ("pass", "config.per_device_train_batch_size = 1", {Dependency.SETTINGS}),
        ("pass", "config.run_name = 'a'", set()),
        ("pass", "setattr(config, name, 1)", {Dependency.SETTINGS}),
        ("pass", "config = GRPOConfig(output_dir='a')", {Dependency.SETTINGS}),
        ("pass", "vars(config).update(extra)", {Dependency.SETTINGS}),
        ("pass", "log(vars(config))", set()),
        ("pass", "config.optim = choose()", {Dependency.SETTINGS}),
        ("pass", "config.deepspeed = 'zero3.json'", {Dependency.SETTINGS}),
        ("args=config", "args=config, optimizers=(adam, None)", {Dependency.SETTINGS}),
        ("    main(*", "    parser.set_defaults(num_generations=4)\n    main(*", {Dependency.SETTINGS}),
        ("    main(*", "    parser.set_defaults(run_name='a')\n    main(*", set()),
        ("    main(*", "    sys.argv += ['--beta', '0']\n    main(*", {Dependency.SETTINGS}),
        ("and_config()", "and_config(['--beta', '0', *sys.argv[1:]])", {Dependency.SETTINGS}),
        ("and_config()", "and_config(sys.argv[1:])", set()),
        ("dtype=model_args.dtype", "dtype=torch.bfloat16", THE_MODEL),
        ("dtype=model_args.dtype", "dtype=torch.bfloat16 if config.bf16 else None", THE_MODEL),
        ("dtype=model_args.dtype", "dtype=None if auto else getattr(torch, model_args.dtype)", set()),
        ("pass", "config.model_init_kwargs['dtype'] = 'bfloat16'", THE_MODEL),
        ("pass", "config.model_init_kwargs |= {'load_in_4bit': True}", THE_MODEL),
        ("pass", "ids = tensor(ids, **{'dtype': torch.long})", set()),
        ("args=config", "args=config, quantization_config=four_bits", THE_MODEL),
        ("pass", "for weight in tower.parameters(): weight.requires_grad = False", {Dependency.LORA}),
        ("pass", "import unsloth; unsloth.FastModel.from_pretrained(model_args.model_name_or_path)", THE_MODEL),
        ("args=config, ", "", {Dependency.SETTINGS}),
        ("model=model_args.model_name_or_path", "model='gpt2'", THE_MODEL),
        ("pass", "m = AutoModelForCausalLM.from_pretrained(model_args.model_name_or_path)", set()),
        (
            "pass",
            "m = AutoModelForCausalLM.from_pretrained(model_args.model_name_or_path, dtype=torch.bfloat16)",
            THE_MODEL,
        ),
        ("pass", "tokenizer.chat_template = 'x'", {Dependency.TOKENIZER}),
        ("get_peft_config(model_args)", "LoraConfig(r=8)", {Dependency.LORA}),
        ("args=config", "args=config, rollout_func=roll", {Dependency.ENGINE}),
        ("    GRPOTrainer(", "    SFTTrainer(", set(Dependency)),
    ],
)
def test_each_override_rests_on_a_sign(old, new, overrides):
    assert set(examine(PLAIN.replace(old, new)).overrides) == overrides | {Dependency.DATA}


@pytest.mark.parametrize(
    ("line", "is_certain"),
    [
        ("config.gradient_checkpointing = True; config.beta = 0.5", True),
        ("if large: config.beta = 0.5", False),
        ("config.beta = 0.5; config.beta *= 2", False),
        ("config.beta = 0.5; config.gradient_checkpointing = False", False),  # the trainer check may yet turn it on
    ],
)
def test_a_constant_that_is_sure_to_be_set_is_planned_with(line, is_certain):
    script = examine(PLAIN.replace("pass", line), trl="0.24.0", transformers="4.57.1")
    job = Job({"beta": 0.1}, make_stack(trl="0.24.0", transformers="4.57.1"), script)
    assert (job.settings.beta, Dependency.SETTINGS in script.overrides) == ((0.5, False) if is_certain else (0.1, True))


def test_a_constant_that_is_set_after_the_trainer_was_built_is_not_planned_with():
    script = examine(PLAIN.replace(".train()", "\n    config.beta = 0.5"))
    assert not script.fixed_values


def test_a_trainer_that_builds_its_own_engine():
    trainer = """\
        import trl, vllm
        class OwnTrainer(trl.GRPOTrainer):
            def __init__(self, model, args, peft_config):
                model = get_peft_model(AutoModelForCausalLM.from_pretrained(model), peft_config)
                self.llm = vllm.LLM(model.name_or_path, device=args.vllm_device)
        """
    write({"own.py": trainer})
    script = examine("from own import OwnTrainer\n" + PLAIN.replace("    GRPOTrainer(", "    OwnTrainer("))
    assert script.builds_engine
    assert set(script.overrides) == {Dependency.DATA, Dependency.ENGINE}
    assert "own.py:5" in script.overrides[Dependency.ENGINE]


def test_a_script_that_builds_its_config_in_code_takes_no_recipe():
    script = examine("from trl import *\nGRPOTrainer('gpt2', [], GRPOConfig(output_dir='out')).train()")
    assert (script.takes_config, script.takes_flags, script.keys_are_complete) == (False, False, False)
    assert {Dependency.SETTINGS, Dependency.MODEL} <= set(script.overrides)


@pytest.mark.parametrize("text", ["#!/bin/bash\nexec python a.py $@ )", "\0", "x = " + "1 + " * 20_000 + "1"], ids=len)
def test_source_that_cannot_be_parsed_may_override_everything(text):
    assert set(examine(text).overrides) == set(Dependency)


def test_a_cycle_of_imports_ends():
    write({"a.py": "from b import GRPOConfig", "b.py": "from a import GRPOConfig"})
    assert not examine("from a import GRPOConfig\n" + PLAIN.replace("import GRPOConfig, ", "import ")).keys_are_complete


def test_a_module_is_found_as_python_would_find_it():
    write({"r1/__init__.py": "raise SystemExit", "r1/grpo/__main__.py": PLAIN})
    assert set(examine_script(Script("r1.grpo"), make_stack(), installed=False).overrides) == {Dependency.DATA}


@pytest.mark.parametrize(
    "script", [Script("nowhere.py", False), Script("no.where"), Script("a b"), Script("\0", False)]
)
def test_a_missing_script_is_bad_input(script):
    with pytest.raises(InputError, match="there is no"):
        examine_script(script, make_stack(), installed=True)


def test_an_installed_release_newer_than_the_tables_is_read_but_not_imported(tmp_path, monkeypatch):
    config = "class GRPOConfig(TrainingArguments):\n    novel: int = 3"
    write({"site/trl/__init__.py": "raise SystemExit", "site/trl/trainer/grpo_config.py": config})
    monkeypatch.setattr("grpo_launch.script.installed_keys.package_folder", lambda name: tmp_path / "site" / name)
    stack = make_stack(trl="9.0")
    script = examine_script(Script(), stack, installed=True)
    assert script.keys["novel"].default == 3
    assert script.keys_are_complete
    assert "num_generations" not in script.keys
    assert not examine_script(Script(), stack, installed=False).keys_are_complete


@pytest.mark.parametrize(("given", "is_own"), [("(muon, None)", True), ("(None, scheduler)", False)])
def test_an_optimizer_given_to_the_trainer_is_the_scripts_own(given, is_own):
    script = examine(PLAIN.replace("args=config,", f"args=config, optimizers={given},"))
    assert bool(script.own_optimizer) == is_own


def test_an_optimizer_set_on_the_trainer_is_the_scripts_own():
    assert examine(PLAIN.replace("pass", "trainer.optimizer = muon")).own_optimizer


@pytest.mark.parametrize(
    ("method", "own"), [("create_optimizer", (True, False)), ("_compute_loss", (False, True)), ("log", (False, False))]
)
def test_a_subclass_may_bring_its_own_optimizer_or_loss(method, own):
    classes = f"""
class Base(GRPOTrainer):
    def {method}(self): ...
class Mine(Base): ...
class Unused(GRPOTrainer):
    def compute_loss(self): ...
def main"""
    script = examine(PLAIN.replace("GRPOTrainer(model", "Mine(model").replace("def main", classes))
    assert (bool(script.own_optimizer), script.has_own_loss) == own
