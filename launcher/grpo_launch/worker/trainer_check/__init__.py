"""The ranks' side of the trainer check. `run.trainer_check` has the launcher's side, and the messages between the two.

`hook` catches the trainer's construction. `observe` reads its `arguments` into a `job` and its `facts`, and changes
none of them. `reconfigure` lays the resulting plan's corrections onto the config.
"""
