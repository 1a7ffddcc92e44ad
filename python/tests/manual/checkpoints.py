import gradmill as gm
import numpy as np


def check(page, new_job):
    with gm.create("local") as kv:
        kv.init("w", np.ones(2, np.float32))
        assert page.run_next(kv=kv).extra == b""
    with gm.open_checkpoint("step-200") as saved:
        assert saved.pull("w").tolist() == [1, 1]
