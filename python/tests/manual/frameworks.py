"""Process groups and frameworks change a whole process, so this page runs under torchrun."""

from support import ROOT, TORCHRUN

from . import Page


def check(page, new_job):
    job = new_job(2)
    job.settings = {"PYTHONPATH": ROOT / "python/tests"}
    job.process(*TORCHRUN, "--nproc-per-node=2", "--module", __name__).ends_with(0)
    # The workers have checked that no block remains.
    page.remaining.clear()


def work(page):
    import accelerate
    import gradmill.torch
    import lightning
    import torch
    import transformers
    from lightning.pytorch.strategies import DDPStrategy

    class Model(torch.nn.Linear):
        def forward(self, inputs):
            return {"loss": super().forward(inputs).mean()}

    model, data = Model(2, 1), [{"inputs": torch.ones(2)}] * 16
    page.run_next(torch=torch)
    assert torch.distributed.get_backend() == "gradmill"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    kv = page.run_next(gradmill=gradmill, model=model, optimizer=optimizer).kv
    assert kv.num_workers == 2

    # Each of the next two blocks stands for a script of its own, and makes its own group.
    torch.distributed.destroy_process_group()
    before = model.bias.item()
    page.run_next(transformers=transformers, data=data).trainer.train()
    assert kv.pull("bias").item() == model.bias.item() < before

    torch.distributed.destroy_process_group()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    names = page.run_next(accelerate=accelerate, batches=torch.utils.data.DataLoader(data, 2))
    assert names.accelerator.num_processes == 2 and len(names.batches) == 4

    trainer = page.run_next(lightning=lightning, DDPStrategy=DDPStrategy).trainer
    assert trainer.strategy.process_group_backend == "gradmill"
    assert not page.remaining
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    work(Page("frameworks"))
