"""Like TRL's own script before 1.14, it passes no checkpoint on to `train`."""

import sys
from pathlib import Path
from types import SimpleNamespace

import stage
import yaml
from transformers.trainer import RANK, RANKS, Trainer

stage.enter(f"rank-{RANK}")
recipe = yaml.safe_load(Path(sys.argv[sys.argv.index("--config") + 1]).read_text())
derived = {"train_batch_size": recipe["per_device_train_batch_size"], "local_process_index": RANK}
derived |= {"process_index": RANK, "world_size": RANKS, "should_save": RANK == 0, "save_on_each_node": False}
defaults = {"resume_from_checkpoint": None, "auto_find_batch_size": False, "save_total_limit": None}
derived |= stage.told("set-in-code") or {}
Trainer(SimpleNamespace(**defaults | {"num_generations": 8} | recipe | derived)).train()
