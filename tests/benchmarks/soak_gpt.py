"""The GPT example, with a record of each step and an exception on request."""

import os
import sys
import time
import zlib
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "docs" / "examples"))

import gpt
from torch.optim.optimizer import register_optimizer_step_post_hook


def after_step(optimizer, *_):
    rank, parameters = os.environ["RANK"], optimizer.param_groups[0]["params"]
    step, crc = int(optimizer.state[parameters[0]]["step"]), 0
    for parameter in parameters:
        crc = zlib.crc32(parameter.detach().numpy(), crc)
    with open(f"steps-{rank}", "a") as file:
        file.write(f"{os.getpid()} {step} {time.monotonic()} {crc}\n")
    if os.path.exists(f"raise-{rank}"):
        os.unlink(f"raise-{rank}")
        raise RuntimeError(f"a fault at step {step}")
    time.sleep(float(os.environ.get("SOAK_PAUSE_S", 0)))


register_optimizer_step_post_hook(after_step)
gpt.main()
