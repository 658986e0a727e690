"""A trainer that only keeps in step with the other ranks, prints and saves, until it is told to finish."""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import stage
from checkpoints import write_checkpoint

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SAVE_STEPS = 3


class TrainerState(SimpleNamespace):
    @classmethod
    def load_from_json(cls, json_path):
        return cls(**json.loads(Path(json_path).read_text()))


class TrainerCallback:
    pass


_gatherings = itertools.count()


def _gather_object(objects):
    number = next(_gatherings)
    stage.tell(f"rank-{RANK}-gives-{number}", objects)
    while None in (given := [stage.told(f"rank-{rank}-gives-{number}") for rank in range(RANKS)]):
        if stage.told("finish"):  # another rank may have heard it a step earlier
            return objects
        time.sleep(0.005)
    return [each for objects in given for each in objects]


sys.modules["accelerate.utils"] = SimpleNamespace(gather_object=_gather_object)


class Trainer:
    def __init__(self, args):
        self.args, self.state, self.callbacks = args, TrainerState(global_step=0), []
        self.model, self.optimizer = SimpleNamespace(parameters=lambda: [SimpleNamespace(requires_grad=True)]), None

    def add_callback(self, callback):
        self.callbacks.append(callback)

    def remove_callback(self, kind):
        self.callbacks = [callback for callback in self.callbacks if not isinstance(callback, kind)]

    def _call(self, event, control):
        for callback in self.callbacks:
            getattr(callback, event, lambda *_: None)(self.args, self.state, control)

    def train(self, resume_from_checkpoint=None):
        if resume_from_checkpoint:
            self.state = TrainerState.load_from_json(Path(resume_from_checkpoint, "trainer_state.json"))
        print(f"rank {RANK} starts at step {self.state.global_step} with micro-batch {self.args.train_batch_size}")
        self._call("on_train_begin", None)
        while self.state.global_step < self.args.max_steps and not stage.told("finish"):
            self.training_step()
            self.state.global_step += 1
            self._wait_for_the_others()
            step = self.state.global_step
            control = SimpleNamespace(
                should_save=step % SAVE_STEPS == 0, should_training_stop=step >= self.args.max_steps
            )
            self._call("on_step_end", control)
            if control.should_save:
                if RANK == 0:
                    self._save_checkpoint()
                self._call("on_save", control)

    def _load_optimizer_and_scheduler(self, checkpoint):
        pass

    def training_step(self):
        time.sleep(0.05)
        print(f"rank {RANK} step {self.state.global_step}")
        print(f"\r{self.state.global_step}/{self.args.max_steps} [00:00", end="", file=sys.stderr)
        names = {"rank": RANK, "step": self.state.global_step, "args": self.args, "stage": stage}
        exec(stage.told("in-each-step") or "", names)

    def _save_checkpoint(self):
        folder = write_checkpoint(Path(self.args.output_dir), self.state.global_step, ranks=RANKS)
        stage.tell(f"saved-{self.state.global_step}", str(folder))

    def _wait_for_the_others(self):
        stage.tell(f"step-of-{RANK}", self.state.global_step)
        while any((stage.told(f"step-of-{rank}") or 0) < self.state.global_step for rank in range(RANKS)):
            if stage.told("finish"):  # another rank may have heard it a step earlier
                return
            time.sleep(0.02)
