"""Reading what the loggers leave, with TensorBoard's and W&B's own code."""

import json
import os
import sys
from collections import defaultdict

# W&B sends nothing anywhere like this.
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def offline_environment(scratch):
    """This process's, without any account or settings that the machine has for W&B."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    homes = {f"WANDB_{kind}_DIR": str(scratch / "home") for kind in ["CACHE", "CONFIG", "DATA"]}
    return kept | homes | OFFLINE | {"FTUNE_PYTHON": sys.executable}


def tensorboard_scalars(run):
    """Each tag's (step, value) pairs."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def wandb_sessions(run):
    """For each process that logged, oldest first, its records by kind."""
    os.environ.update(OFFLINE)
    from wandb.proto.wandb_internal_pb2 import Record

    sessions = []
    for file in sorted(run.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        sessions.append(defaultdict(list))
        for record in map(Record.FromString, log_records(file.read_bytes())):
            kind = record.WhichOneof("record_type")
            sessions[-1][kind].append(getattr(record, kind))
    return sessions


def log_records(data):
    """The records of LevelDB's log format, after W&B's header."""
    block, header, at, record = 32768, 7, 7, b""
    while at + header <= len(data):
        if block - at % block < header:
            at += block - at % block
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record += data[at + header : at + header + size]
        at += header + size
        if kind in (1, 4):  # A whole record, or its last part.
            yield record
            record = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_history(session):
    return [values_of(record.item) for record in session["history"]]
