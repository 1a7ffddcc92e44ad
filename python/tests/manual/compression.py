import gradmill as gm
import numpy as np


def check(page, new_job):
    # bf16 rounds this to 1.
    value = np.array([1 + 2**-10], np.float32)
    with gm.create("local") as kv:
        kv.init("w", value)
        page.run_next(kv=kv)
        kv.init("later", value)
        assert kv.pull("w") == value
        assert kv.pull("later") == 1
