"""What reward functions ask for, read from their source without running it."""

import ast
import importlib.machinery
import importlib.util
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from grpo_launch.config.job import Job
from grpo_launch.data.errors import AbsentError, UnreadError
from grpo_launch.disk import shown_path
from grpo_launch.facts.text import Reward
from grpo_launch.findings import Place, Skipped
from grpo_launch.spelling import closest
from grpo_launch.upstream.trl import BUILT_IN_REWARDS

Function = ast.FunctionDef | ast.AsyncFunctionDef

_BRANCHES = (ast.If, ast.IfExp, ast.Try, ast.Match, ast.BoolOp)
_THINK_TAG = "<think>"


def probe_rewards(job: Job, *, is_here: bool) -> tuple[tuple[Reward, ...] | None, list[Skipped]]:
    if not job.script.is_trls_own:
        return None, [Skipped("rewards", f"{job.script.target} chooses its own reward functions")]
    model, names = job.value("reward_model_name_or_path"), job.value("reward_funcs") or ()
    rewards = [Reward(str(model))] if model else []
    skipped = []
    for name in map(str, [names] if isinstance(names, str) else names):
        try:
            rewards.append(_named(name, job, is_here))
        except (AbsentError, UnreadError) as error:
            is_certain = is_here and isinstance(error, AbsentError)
            rewards.append(Reward(name, problem=str(error) if is_certain else None))
            skipped += [] if is_certain else [Skipped("rewards", f"{name}: {error}")]
    return tuple(rewards), skipped


def built_in_reward(name: str, *, is_here: bool) -> Reward:
    known = BUILT_IN_REWARDS[name]
    is_missing = is_here and known.needs_package and importlib.util.find_spec(known.needs_package) is None
    return Reward(
        name,
        required=known.required,
        reads_messages=known.reads_messages,
        expects_think_tag=known.expects_think_tag,
        missing_package=known.needs_package if is_missing else None,
    )


def reward_of(name: str, function: Function, place: Place | None = None) -> Reward:
    arguments = function.args
    without_default = arguments.args[: len(arguments.args) - len(arguments.defaults)] if arguments.args else []
    without_default += [
        argument for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if not default
    ]
    required = [argument.arg for argument in without_default]
    subscripts = [node for node in _always_run(function.body) if isinstance(node, ast.Subscript)]
    if arguments.kwarg:
        required += _keys_read(subscripts, arguments.kwarg.arg, function)
    return Reward(
        name,
        place=place,
        required=tuple(dict.fromkeys(required)),
        accepted=None if arguments.kwarg else tuple(argument.arg for argument in arguments.args + arguments.kwonlyargs),
        reads_messages=_reads_messages(subscripts, function),
        expects_think_tag=_expects_think_tag(function),
    )


def _named(name: str, job: Job, is_here: bool) -> Reward:
    offered = [key for key, known in BUILT_IN_REWARDS.items() if job.stack.has(known.versions)]
    module, _, function = name.rpartition(".")
    if function in offered and (not module or (module.startswith("trl.rewards") and not function.startswith("get_"))):
        return replace(built_in_reward(function, is_here=is_here), name=name)
    if module:
        return _from_module(name, _source_of(module, job), function)
    if name in BUILT_IN_REWARDS:
        return Reward(name, problem=f"it arrived in trl {BUILT_IN_REWARDS[name].versions.since}")
    return Reward(name, problem=f"{job.stack.label('trl')} has only {', '.join(offered)}{_hint(name, offered)}")


def _hint(name: str, names: list[str]) -> str:
    guess = closest(name, names, likeness=0.5)
    return f" (did you mean {guess}?)" if guess else ""


def _source_of(module: str, job: Job) -> Path:
    """Finds it as TRL's import would, the working directory first, but imports none of its packages."""
    top, *inner = module.split(".")
    if not top or not all(inner):
        raise AbsentError(f"{module} is no module name")
    finder = importlib.machinery.PathFinder
    finder.invalidate_caches()
    spec = finder.find_spec(top, [str(Path.cwd()), *filter(None, job.env.get("PYTHONPATH", "").split(":"))])
    if spec is None or spec.origin is None:  # a bare folder yields to an installed package of its name
        installed = importlib.util.find_spec(top)
        spec = installed if installed and (installed.origin or spec is None) else spec
    for part in inner:
        folders = spec and spec.submodule_search_locations
        spec = finder.find_spec(part, list(folders)) if folders else None
    if spec is None:
        raise AbsentError(f"there is no module {module} in the working directory or among the installed packages")
    if not (spec.origin or "").endswith(".py"):
        raise UnreadError(f"{module} has no source to read")
    return Path(str(spec.origin))


def _from_module(name: str, path: Path, function: str) -> Reward:
    shown = shown_path(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the user's escapes, which their own import will report
            tree = ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise AbsentError(f"{shown}:{error.lineno} is not valid Python: {error.msg}") from None
    except (OSError, ValueError, RecursionError, MemoryError):
        raise UnreadError(f"{shown} cannot be read") from None
    bindings = list(_bindings(tree))
    defined = {node.name: node for node in tree.body if isinstance(node, Function)}
    if function in defined and bindings.count(function) == 1 and not defined[function].decorator_list:
        return reward_of(name, defined[function], Place(shown, defined[function].lineno))
    if {function, "*", "__getattr__", "globals", "setattr"} & set(bindings):
        raise UnreadError("it is no plain function, so its arguments are not known")
    return Reward(name, Place(shown), problem=f"{shown} defines no {function}{_hint(function, list(defined))}")


def _bindings(tree: ast.AST) -> Iterator[str]:
    """Every name that the module may bind, and the calls with which it could bind any."""
    for node in ast.walk(tree):
        if isinstance(node, Function | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Store) or node.id in ("globals", "setattr")):
            yield node.id


def _always_run(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """The nodes that no condition guards, up to the first statement that may leave early."""
    for statement in body:
        pending: list[ast.AST] = [statement]
        while pending:
            node = pending.pop()
            if not isinstance(node, (*_BRANCHES, Function, ast.Lambda)):
                yield node
                pending += ast.iter_child_nodes(node)
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return


def _keys_read(subscripts: list[ast.Subscript], mapping: str, function: Function) -> list[str]:
    uses = [node for node in ast.walk(function) if isinstance(node, ast.Name) and node.id == mapping]
    reads = [node for node in ast.walk(function) if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)]
    if len(uses) != sum(node.value in uses for node in reads):  # it may test for a key, or set one
        return []
    return [key for node in subscripts if node.value in uses and isinstance(key := _index(node), str)]


def _index(node: ast.AST) -> object:
    return node.slice.value if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) else None


def _reads_messages(subscripts: list[ast.Subscript], function: Function) -> bool:
    """Whether it takes `completion[0]["content"]` of each completion, without asking what a completion is."""
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    if any(node.id == "isinstance" or (node.id == "completions" and isinstance(node.ctx, ast.Store)) for node in names):
        return False
    loops = [node for node in ast.walk(function) if isinstance(node, ast.For | ast.comprehension)]
    items = {name for loop in loops if "completions" in _names_in(loop.iter) for name in _names_in(loop.target)}
    return any(
        _index(node) == "content" and isinstance(node.value, ast.Subscript) and _names_in(node.value.value) & items
        for node in subscripts
    )


def _names_in(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _expects_think_tag(function: Function) -> bool:
    """Whether it holds a pattern that starts with the tag. One that also holds the bare tag may put it back itself."""
    texts = [node.value for node in ast.walk(function) if isinstance(node, ast.Constant)]
    tagged = [text.lstrip("^") for text in texts if isinstance(text, str) and text.lstrip("^").startswith(_THINK_TAG)]
    return bool(tagged) and all("</think>" in text for text in tagged)
