"""In a real Jupyter kernel."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from tests.gpus import require_gpus

pytestmark = pytest.mark.any_device
SETUP = """
import collections, os, time, warnings, torch
import torch.nn.functional as F
from torch import nn
from learnlite import *

Pair = collections.namedtuple("Pair", "left right")
scale = 1.0

class Points(torch.utils.data.Dataset):
    def __len__(self): return 32
    def __getitem__(self, i): return torch.tensor([i / 32, 1.0]), i % 2

def collate(rows):
    x, y = torch.utils.data.default_collate(rows)
    return Pair(x, x), y

class Net(nn.Linear):
    def forward(self, pair): return scale * super().forward(pair.left + pair.right)

class Count(Callback):
    steps, pause = 0, 0
    def on_step_end(self, **_):
        self.steps += 1
        if self.pause and self.steps % 3 == 0: print("stepping", flush=True)
        if self.steps > 2: time.sleep(self.pause)

model, count = Net(2, 2), Count()
data = DataBunch.create(Points(), Points(), bs=4, collate_fn=collate, num_workers=1)
metrics = [lambda o, t: o.mean()]
device = os.environ["LEARNLITE_TEST_DEVICE"]
learn = Learner(data, model, loss_func=F.cross_entropy, metrics=metrics, callbacks=[count], device=device)
learn.to_distributed(nprocs=2)
"""


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel()
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.run(SETUP)

    def begin(self, code):
        self.request = self.client.execute(code)

    def until(self, wanted):
        messages = []
        while not messages or not wanted(messages[-1]):
            message = self.client.get_iopub_msg(timeout=90)
            if message["parent_header"].get("msg_id") == self.request:
                messages.append(message["content"])
        return messages

    def finish(self):
        return self.until(lambda content: content.get("execution_state") == "idle")

    def run(self, code):
        self.begin(code)
        messages = self.finish()
        assert not any("ename" in content for content in messages), messages
        return messages

    def start_slow_fit(self, pause):
        self.begin(f"count.pause = {pause}; before = model.weight.clone(); learn.fit(1000)")
        self.until(lambda content: "stepping" in content.get("text", ""))
        return self.process.children(recursive=True)


@pytest.fixture
def kernel():
    require_gpus(2)
    kernel = Kernel()
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_cells_definitions_work_after_local_training_and_show_live(kernel):
    kernel.run("torch.set_num_threads(2); torch.randn(999, 999) @ torch.randn(999, 999); learn.to_local().fit(1)")
    messages = kernel.run("count.pause = 0.1; learn.to_distributed(nprocs=2).fit(2, callbacks=[ShowGraph(0.2)])")
    shown = [content["data"] for content in messages if "data" in content]
    tables = [data["text/html"] for data in shown if "text/html" in data]
    assert any("<progress" in html for html in tables) and {html.count("<tr>") for html in tables} >= {2, 3}
    assert sum("image/png" in data for data in shown) > 1
    kernel.run("assert count.steps == 16 and learn.model is model and type(model) is Net and len(learn.opt.state) == 2")
    # The class must still see the notebook's variables, and the next ranks their new values.
    kernel.run("scale = 0.0; assert not learn.get_preds()[0].any() and not learn.get_preds(local=True)[0].any()")
    said = kernel.run("launch(lambda: (print('hello'), warnings.warn('careful')), 2);")
    text = "".join(content.get("text", "") for content in said)
    assert text.count("hello\n") == 2 and text.count("UserWarning: careful") == 1
    kernel.run("class Mine(Exception): pass\ndef fail(): raise Mine('on purpose')")
    kernel.begin("try: launch(fail, 1)\nexcept Mine as error: print(error.__cause__)")
    assert "raise Mine('on purpose')" in "".join(content.get("text", "") for content in kernel.finish())
    kernel.run("rows = own_share(lambda rank, size: [(Pair(*torch.ones(2, 2, 2)), torch.tensor([rank, size]))])")
    kernel.run("assert learn.get_preds(rows)[1].tolist() == [0, 2, 1, 2]")
    (template,) = alive(kernel.process.children(recursive=True))
    used = sum(template.cpu_times()[:2])
    time.sleep(0.5)
    assert sum(template.cpu_times()[:2]) == used


def test_an_interrupt_keeps_the_progress_and_a_second_ends_the_ranks(kernel):
    kernel.start_slow_fit(0.2)
    began = time.monotonic()
    kernel.manager.interrupt_kernel()
    assert [content["ename"] for content in kernel.finish() if "ename" in content] == ["KeyboardInterrupt"]
    assert time.monotonic() - began < 2.2
    kernel.run("assert count.steps == len(learn.recorder.losses) == learn.opt.state[model.bias]['step'] >= 3")
    kernel.run("assert not torch.equal(before, model.weight) and read_history('tmp').run['status'] == 'interrupted'")

    kernel.run("count.steps = 2")
    processes = kernel.start_slow_fit(600)
    for _ in range(2):
        kernel.manager.interrupt_kernel()
        time.sleep(0.3)
    assert [content["ename"] for content in kernel.finish() if "ename" in content] == ["KeyboardInterrupt"]
    assert len(alive(processes)) == 1
    kernel.run("count.pause = 0; learn.fit(1)")


def test_nothing_listens_beyond_loopback_or_outlives_the_kernel(kernel):
    processes = kernel.start_slow_fit(600)
    sockets = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1"}
    (folder,) = {
        Path(each.laddr).parent for each in kernel.process.net_connections("unix") if "learnlite" in each.laddr
    }
    assert folder.stat().st_mode & 0o077 == 0
    os.kill(kernel.process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 5
    while alive(processes) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(processes) >= 5 and not alive(processes) and not folder.exists()
