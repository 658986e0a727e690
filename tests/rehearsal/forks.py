"""python -m tests.rehearsal.forks FOLDER...: rehearses each folder's command in a fork, so that imports are shared."""

import gc
import importlib
import os
import pickle
import runpy
import sys
from pathlib import Path

from grpo_launch.worker import rehearsal
from grpo_launch.worker.install import install

# All but TRL, which has to meet the stand-in for vLLM as it is imported.
SLOW_IMPORTS = ("torch._dynamo", "transformers.trainer", "transformers.pipelines", "datasets", "deepspeed")


def rehearse(folder):
    request, argv = pickle.loads((folder / "request.pickle").read_bytes())
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if isinstance(request, dict):  # the variables of a launcher's command
        os.environ.update(request)
        install()
    else:
        rehearsal.install(folder / "rehearsal", request)
    if argv[0] == "-m":
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = argv
        runpy.run_path(str(folder / argv[0]), run_name="__main__")


def main(folders):
    sys.modules["kernels"] = None  # an older huggingface_hub cannot import it
    gc.set_threshold(200_000)
    os.environ.update(rehearsal.ENVIRONMENT)
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    if sys.modules["transformers"].__version__.startswith("4."):
        # As the torch of its day did, when DeepSpeed drops the parameter group that LoRA leaves empty.
        sys.modules["torch.optim.lr_scheduler"].zip = lambda *groups, **_: zip(*groups, strict=False)
    gc.freeze()
    for folder in folders:
        if os.fork() == 0:
            return rehearse(folder)
        os.wait()
    os._exit(0)


if __name__ == "__main__":
    main([Path(each) for each in sys.argv[1:]])
