import gradmill as gm
import numpy as np
import torch


def check(page, new_job):
    ids, ones = np.array([5, -1]), np.ones((2, 64), np.float32)
    with gm.create("local") as kv:
        names = page.run_next(gm=gm, kv=kv, ids=ids, gradients=ones, pretrained=2 * ones)
        assert names.rows.shape == (2, 64)
        assert (kv.pull_rows("emb", ids) == 2).all()

    with gm.create("local") as kv:
        page.run_next(kv=kv)
        for admitted in [0, 2]:
            kv.push_rows("emb", ids, ones)
            kv.flush("emb")
            assert kv.count_rows("emb") == admitted

    with gm.create("local") as kv:
        rows = page.run_next(
            kv=kv,
            user_ids=torch.tensor([1, 2]),
            item_ids=torch.tensor([[7, -1], [7, 8]]),
            history_ids=torch.tensor([7, 7, 8]),
            offsets=torch.tensor([0, 1]),
        ).rows
        assert rows["user"].shape == (2, 64)
        assert rows["item"].equal(rows["history"])
