"""Passes a run's metrics to Weights & Biases. ftune carries this text, and runs it with `-c`.

Each line of standard input is a JSON object: first the run's `folder`, `name`, `settings` and
`recipe`; then a `log` for each step; last an `exit_code`. Lines of standard output are for the
user, but for `finished`. After a failure, the last line of standard error says why.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any


def start(request: dict[str, Any]) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb
        import yaml
    except ImportError as error:
        sys.exit(f"{error}. Install wandb, or name a Python that has it with FTUNE_PYTHON")

    defaults = {"project": "ftune", "name": request["name"]}
    unset = {
        key: value for key, value in defaults.items() if f"WANDB_{key.upper()}" not in os.environ
    }
    run = wandb.init(
        **(unset | request["settings"]),
        dir=request["folder"],
        resume="allow",
        # What the client would gather by itself describes this process, not the training.
        settings=wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        ),
    )
    run.config.update(yaml.safe_load(request["recipe"]), allow_val_change=True)
    # W&B's own step can't go back, as a run does that is resumed after a kill.
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    return run


def main() -> None:
    # With `-c`, a folder called wandb in the working directory would pass for the package.
    sys.path[:] = [entry for entry in sys.path if entry]
    to_user = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
    os.dup2(2, 1)

    run = start(json.loads(sys.stdin.readline()))
    print(run.url or f"offline, in {Path(run.dir).parent}", file=to_user)
    exit_code = 1
    for message in map(json.loads, sys.stdin):
        if "exit_code" in message:
            exit_code = message["exit_code"]
            break
        run.log(message["log"])
    run.finish(exit_code=exit_code)
    print("finished", file=to_user)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
