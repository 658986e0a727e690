"""Like TRL's own script before 1.14, it passes no checkpoint on to `train`."""

import sys
from pathlib import Path
from types import SimpleNamespace

import stage
import yaml
from transformers.trainer import RANK, Trainer

stage.enter(f"rank-{RANK}")
recipe = yaml.safe_load(Path(sys.argv[sys.argv.index("--config") + 1]).read_text())
derived = {"train_batch_size": recipe["per_device_train_batch_size"], "local_process_index": RANK}
defaults = {"resume_from_checkpoint": None, "auto_find_batch_size": False, "save_total_limit": None}
Trainer(SimpleNamespace(**defaults | {"num_generations": 8} | recipe | derived)).train()
