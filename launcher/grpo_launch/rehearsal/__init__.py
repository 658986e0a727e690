"""The launcher's side of `--rehearse`. `worker.rehearsal` is the side that runs in the script's process."""
