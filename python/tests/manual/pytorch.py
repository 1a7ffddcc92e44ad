from ._shared import Regression, export


def check(page, new_job):
    export(job := new_job(1).start())
    task = Regression()
    with page.run_next(model=task.model, optimizer=task.optimizer).kv:
        page.run_next(total=50, loss_of=task.loss)
        assert task.loss() < 0.01
    job.ends_with(0)
