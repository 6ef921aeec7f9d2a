"""A pod that holds a GPU's memory and does no work on it."""

from podthaw.rules.text import amount
from podthaw.rules.usage.conditions.look import UNKNOWN, Answer, Look, named
from podthaw.rules.usage.gpus import added_up
from podthaw.rules.usage.standing import Finding

IDLE_SECONDS = 600  # longer than loading a model or writing a checkpoint takes
_LEAST_BYTES = 256 << 20


def gpu_idle(look: Look) -> Answer:
    if (reading := look.history.gpus) is None:
        return None
    percent, held = added_up(reading.uses)
    if percent is None or held is None:
        return UNKNOWN
    if reading.idle_since is None or reading.at - reading.idle_since < IDLE_SECONDS or held < _LEAST_BYTES:
        return None
    largest = max(reading.uses, key=lambda use: use.memory_bytes or 0).pid
    who = next((f", most of it in {named(p)}" for p in look.processes() if p.stat.pid == largest), "")
    return Finding(
        "HoldsMemory",
        lambda naming: (
            f"The pod holds {amount(held)} of GPU memory{who}, and has done no work on a GPU for "
            f"{IDLE_SECONDS // 60} minutes or more. If it should be at work, podthaw inspect says what it waits for."
        ),
        since=reading.idle_since,
    )
