"""Each example learns something, and gives on two ranks what it gives in one process."""

import importlib
import json
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch

from learnlite import read_history
from tests.distributed.test_launchers import mpirun
from tests.support import ROOT, close, finish, free_port, require, run, script, start, torchrun

EXAMPLES = ROOT / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")


def alone(name, *arguments):
    """Run an example as one process, and return its history, which the next run would move aside."""
    run(sys.executable, EXAMPLES / name, *arguments)
    history = read_history("tmp")
    if Path("models").exists():
        Path("models").rename("models-alone")
    return history


@pytest.mark.parametrize("launcher", [lambda path: run(sys.executable, path), torchrun], ids=["script", "torchrun"])
def test_digits(launcher):
    assert launcher(EXAMPLES / "digits.py").count("Merged") == 1
    assert read_history("tmp/digits")["accuracy"][-1] >= 0.97 and Path("tmp/digits.png").exists()


def test_ptychography():
    one = alone("ptychography.py")
    torchrun(EXAMPLES / "ptychography.py")
    adam_one, adam_two = read_history("tmp/run-001"), read_history("tmp/run-003")
    close(adam_two.losses, adam_one.losses, 1e-4)
    assert (
        max(one.losses[-1], read_history("tmp").losses[-1]) < adam_one.losses[0] / 500 and Path("object.png").exists()
    )


def test_vqgan(monkeypatch):
    one = alone("vqgan.py", "--bs=16")
    mpirun(EXAMPLES / "vqgan.py")
    two = read_history("tmp")
    close(two.losses[:40], one.losses[:40], 1e-4)
    monkeypatch.syspath_prepend(EXAMPLES)
    vqgan = importlib.import_module("vqgan")
    model, volumes = torch.nn.ModuleDict({"autoencoder": vqgan.Autoencoder()}), vqgan.blobs(200)
    model.load_state_dict(torch.load("models/vqgan.pth")["model"], strict=False)
    assert (model.autoencoder(volumes)[0] - volumes).square().mean() < 0.7 * volumes.var() and len(two.ranks) == 2
    assert "had finished" in mpirun(EXAMPLES / "vqgan.py")


def test_mnist_with_sagemakers_variables():
    require(FASHION.exists(), "the package dataset-fashion-mnist")
    small = "--epochs=2", "--limit=640", "--dropout=0"
    one = alone("mnist_sagemaker.py", *small, "--bs=32")
    job = {"SM_HOSTS": json.dumps(["algo-2", "algo-1"]), "SM_CHANNEL_TRAINING": FASHION, "OMP_NUM_THREADS": 1}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = sys.executable, EXAMPLES / "mnist_sagemaker.py", *small, "--bs=16", "--backend=gloo"
    for host in [start(*command, SM_CURRENT_HOST=name, SM_MODEL_DIR=name, **job) for name in ("algo-1", "algo-2")]:
        finish(host)
    two = read_history("tmp")
    close(two.losses[:5], one.losses[:5], 1e-3)
    assert two["accuracy"][-1] > 0.6 and two.lrs[-1] == 0.7
    assert [path.parent.name for path in Path().glob("algo-*/*.pth")] == ["algo-1"]


def test_language_model():
    small = "--characters=60000", "--epochs=2"
    one = alone("language_model.py", *small, "--bs=32")
    assert torchrun(EXAMPLES / "language_model.py", *small).count("From the ranks' files") == 1
    close(read_history("tmp").losses, one.losses, 1e-3)
    assert read_history("tmp")["perplexity"][-1] < 12
    assert float(run(sys.executable, EXAMPLES / "language_model.py", *small, "--parallel").split()[-2]) < 12


def test_segmentation_on_two_nodes(nodes):
    command = sys.executable, EXAMPLES / "segmentation.py", "--no-flips"
    run(*command, "--nprocs=1", "--bs=16")
    one = read_history(next(Path("runs").glob("*/tmp")))
    nodes(lambda node: [*command, "--nprocs=1", "--nnodes=2", f"--node-rank={node}", "--master=10.77.0.1:29500"])
    (folder,) = {path.name for path in Path().glob("node*/runs/*")}
    run("cp", "-r", "node1/runs", "node0")
    two = read_history(f"node0/runs/{folder}/tmp")
    close(two["train_loss"], one["train_loss"], 0.02)  # bfloat16 rounds each rank's gradient
    assert two["dice"][-1] > 0.9
    run(*command, "--epochs=1")


def test_fashion_mnist_on_a_small_part():
    require(FASHION.exists(), "the package dataset-fashion-mnist")
    run(sys.executable, EXAMPLES / "fashion_mnist.py", "--limit=2000", "--epochs=2")
    assert read_history("tmp")["accuracy"][-1] > 0.75 and "opt" in torch.load("models/fashion.pth")


@pytest.mark.parametrize("where", ["notebook", "torchrun"])
def test_lora_learns_and_saves_only_its_adapters(where):
    code = (EXAMPLES / "lora.py").read_text()
    assert code.count("60, 64, 4") == 1
    code = code.replace("60, 64, 4", "3, 8, 4")
    if where == "notebook":
        nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), timeout=200)
    else:
        torchrun(script(code))
    history = read_history("lora/tmp")
    assert len(history.ranks) == 2 and history["valid_loss"][-1] < history["valid_loss"][0]
    assert {name: len(steps) for name, (steps, _) in history.logged.items()} == dict.fromkeys(
        ["accuracy", "grad_norm", "valid_accuracy"], 3
    )
    sizes = [path.stat().st_size for path in Path("lora/models").rglob("*.pth")]
    assert len(sizes) == 4 and max(sizes) < 3e6


@pytest.mark.parametrize(
    "path", [*sorted(ROOT.glob("nbs/*.ipynb")), EXAMPLES / "finetune_text.ipynb"], ids=lambda path: path.stem
)
def test_notebooks_run_and_show_their_table(path):
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=200)
    shown = [
        output.get("data", {}).get("text/html", "") for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert any("valid_loss" in html for html in shown) and not any("<progress" in html for html in shown)
