"""DDP, Trainer, Accelerate and Lightning on gradmill, against their own runs on Gloo."""

import json
import re
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import GRADMILL, ROOT, TORCHRUN

# This script runs an example, and fails if DDP all-reduces gradients that the servers should
# average.
ONCE = """
import os, runpy, sys
from gradmill.torch._process_group import ProcessGroup
allreduce = ProcessGroup.allreduce

def watched(self, tensors, opts=None):
    assert tensors[0].numel() < 100, "gradients travel twice"
    return allreduce(self, tensors, opts)

ProcessGroup.allreduce = watched
sys.argv.pop(0)
sys.path.append(os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0])
"""


@pytest.mark.parametrize("framework", ["ddp", "trainer", "accelerate", "lightning"])
def test_a_framework_matches_its_run_on_gloo(new_job, tmp_path, framework):
    def train(launcher, output, *flags):
        job = new_job(2)
        job.settings = {"GLOO_SOCKET_IFNAME": "lo"}
        job.process(*launcher, script, f"--output={output}", *flags).ends_with(0)
        weights = load_file(file := tmp_path / output / "model.safetensors")
        file.unlink()
        return weights

    script = ROOT / f"examples/python/frameworks/with_{framework}.py"
    torchrun, launch = (
        [*TORCHRUN, "--nproc-per-node=2"],
        [GRADMILL, "launch", "-n2", "-s1", sys.executable],
    )
    expected = train(torchrun, "gloo", "--backend=gloo")
    for arguments in [
        (torchrun, "backend"),
        (launch, "backend under launch"),
        ([*launch, "-c", ONCE], "servers", "--on-servers"),
        (torchrun, "servers", "--on-servers", "--resume"),
    ]:
        torch.testing.assert_close(train(*arguments), expected, rtol=0, atol=1e-5)


# This script trains a model with PyTorch's embedding layer under DDP, and then with a table.
TABLES = """
import sys, accelerate, gradmill as gm, gradmill.torch, lightning, torch, transformers
from lightning.pytorch.strategies import DDPStrategy

torch.distributed.init_process_group("gradmill")
kv, random = gm.create("dist_sync"), torch.Generator().manual_seed(0)
start = torch.randn(20, 4, generator=random)
data = [{"ids": ids} for ids in torch.randint(20, (32, 3), generator=random)]

class Model(lightning.LightningModule):
    def __init__(self, bag):
        super().__init__()
        torch.manual_seed(0)
        self.bag, self.head = bag, torch.nn.Linear(4, 1)

    def forward(self, ids):
        return {"loss": (self.head(self.bag(ids)) - 3).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        sgd = torch.optim.SGD(self.parameters(), 0.1)
        if isinstance(self.bag, torch.nn.EmbeddingBag):
            return sgd
        return gradmill.torch.DistributedOptimizer(sgd, self.named_parameters(), kv)

def with_trainer(model):
    arguments = transformers.TrainingArguments(
        "run", 2, gradient_accumulation_steps=2, use_cpu=True, save_strategy="no"
    )
    optimizers = model.configure_optimizers(), None
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers).train()

def with_accelerate(model):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = torch.utils.data.DataLoader(data, 2)
    ddp, optimizer, loader = accelerator.prepare(model, model.configure_optimizers(), loader)
    for batch in loader:
        with accelerator.accumulate(ddp):
            accelerator.backward(ddp(**batch)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

def with_lightning(model):
    lightning.Trainer(
        strategy=DDPStrategy(process_group_backend="gradmill"), devices=2, max_epochs=2,
        accumulate_grad_batches=2, gradient_clip_val=1.0, logger=False, enable_checkpointing=False,
    ).fit(model, torch.utils.data.DataLoader(data, 2))

for train in [with_trainer, with_accelerate, with_lightning]:
    plain = Model(torch.nn.EmbeddingBag.from_pretrained(start.clone(), False))
    train(plain)
    options = {"optimizer": gm.SGD(lr=0.1), "follow_scheduler": True}
    name = train.__name__
    ours = Model(gradmill.torch.EmbeddingBag.from_pretrained(kv, name, start, False, **options))
    train(ours)
    assert (plain.bag.weight - start).abs().max() > 0.01
    got = kv.pull_rows(name, torch.arange(20)), ours.head.weight
    torch.testing.assert_close(got, (plain.bag.weight, plain.head.weight), rtol=0, atol=1e-5)
    ours.requires_grad_(False)
"""


def test_tables_are_clipped_accumulated_and_scheduled_inside_each_framework(new_job):
    new_job(2, 2).launch(sys.executable, "-c", TABLES)


LORA = """
import os, sys, gradmill.torch, peft, torch, transformers

torch.distributed.init_process_group("gradmill")
kv, name = gradmill.create("dist_sync"), "distilbert/distilgpt2"
torch.manual_seed(0)
no_dropout = dict(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
base = transformers.AutoModelForCausalLM.from_pretrained(name, **no_dropout)
lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, bias="lora_only")
model = peft.get_peft_model(base, lora)
adamw = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-3)
optimizer = gradmill.torch.DistributedOptimizer(adamw, model.named_parameters(), kv, buffers=model)
text = open("/usr/share/games/fortunes/science").read(2000)
tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(text)[:64])

class Killer(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if (state.global_step, kv.rank, resumes) == (3, 1, False):
            os.kill(os.getpid(), 9)

resumes = os.path.exists("run/checkpoint-2")
arguments = transformers.TrainingArguments(
    "run", max_steps=4, per_device_train_batch_size=2, save_steps=2, use_cpu=True
)
data = [{"input_ids": each, "labels": each} for each in tokens.split(16)]
trainer = transformers.Trainer(
    model, arguments, train_dataset=data, optimizers=(optimizer, None), callbacks=[Killer]
)
trainer.train(resumes)
kv.save("final")
loss = model.eval()(tokens[None], labels=tokens[None]).loss.item()
print("result", [resumes + 0, loss, tokens.tolist()])
"""


def test_lora_through_trainer_is_killed_resumes_and_exports(new_job, tmp_path):
    import peft

    job = new_job(2, 1)
    log = job.process(GRADMILL, "launch", "--restart", sys.executable, "-c", LORA).ends_with(0)
    has_resumed, loss, tokens = json.loads(re.search(r"result (.*)", log)[1])
    config = "--config=run/checkpoint-4/adapter_config.json"
    job.process(GRADMILL, "checkpoint", "export", "final", "adapter", config).ends_with(0)

    tokens = torch.tensor([tokens])
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    before = base(tokens, labels=tokens).loss.item()
    after = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(tokens, labels=tokens).loss
    assert has_resumed and after.item() == pytest.approx(loss, abs=1e-5) and loss < before - 0.01


@pytest.mark.parametrize("kind", ["tied", "with buffers"])
def test_an_export_is_a_folder_for_from_pretrained(new_job, tmp_path, kind):
    from gradmill.torch import DistributedOptimizer

    def work(kv):
        as_in_ddp = torch.nn.ModuleDict({"module": model})
        optimizer = DistributedOptimizer(
            torch.optim.SGD(model.parameters()), as_in_ddp.named_parameters(), kv, buffers=as_in_ddp
        )
        model(inputs).logits.sum().backward()
        optimizer.step()
        kv.save("a")

    if kind == "tied":
        config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)
        model, inputs = transformers.GPT2LMHeadModel(config), torch.arange(4)[None]
    else:
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
        model, inputs = transformers.ResNetForImageClassification(config), torch.rand(2, 3, 8, 8)
    config.save_pretrained(tmp_path)
    (job := new_job(1)).run(work)
    export = [GRADMILL, "checkpoint", "export", "a", "folder", "--config"]
    assert "no configuration" in job.process(*export, __file__).ends_with(1)
    job.process(*export, "config.json").ends_with(0)
    loaded = type(model).from_pretrained(tmp_path / "folder")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
