"""The package's shape, and the code in its manual."""

import ast
import inspect
import re
import runpy
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch

import learnlite
from learnlite.distributed.trainer import SHARDS_FROM
from tests.support import ROOT, run, script

PACKAGE = ROOT / "learnlite"
LAYERS = ["history", "base", "data", "scores", "loop", "callbacks", "checkpoint", "distributed", "workers"]
LAYERS += ["interpret", "dispatch", "learner", "check", "cli", "__main__", "__init__"]
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}


def without_type_imports(node):
    """All nodes but those under `if TYPE_CHECKING`, where lower layers name `Learner` for mypy."""
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from without_type_imports(child)


def test_no_modules_import_each_other_in_a_circle():
    imports = {}
    for path, tree in SOURCES.items():
        imports[path] = set()
        for node in without_type_imports(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                imports[path] |= {Path(f"{source}.py"), *(source / f"{alias.name}.py" for alias in node.names)}
    assert set(SOURCES) <= set(TopologicalSorter(imports).static_order())


def test_imports_point_one_way():
    for path, tree in SOURCES.items():
        layer = LAYERS.index(Path(path.parts[0]).stem)
        for node in without_type_imports(tree):
            if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
                for name in [node.module] if node.module else {alias.name for alias in node.names} - {"__version__"}:
                    assert LAYERS.index(name.split(".")[0]) < layer, f"{path} imports {name}"
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                assert layer > 0 or not any(name.startswith("torch") for name in names), path
                assert layer >= LAYERS.index("distributed") or "torch.distributed" not in names, path


def test_private_names_of_other_libraries_are_used_in_one_module():
    nodes = [(path, node) for path, tree in SOURCES.items() for node in ast.walk(tree)]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.id for _, node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [(path, node) for path, node in nodes if isinstance(node, ast.Attribute)]
    on_self = [node for _, node in attributes if getattr(node.value, "id", "") == "self"]
    ours |= {node.attr for node in on_self if isinstance(node.ctx, ast.Store)} | {"_exit"}
    foreign = {path.name for path, node in attributes if re.match(r"_[^_]", node.attr) and node.attr not in ours}
    assert foreign == {"torch_private.py"}


def test_public_names_are_documented_and_typed():
    stub = re.findall(r"(\w+) as \1", (PACKAGE / "__init__.pyi").read_text())
    assert sorted(stub) == sorted(learnlite.__all__)
    public = {name: getattr(learnlite, name) for name in learnlite.__all__ if name != "Changes"}
    for owner in learnlite.Learner, learnlite.DataBunch, learnlite.World, learnlite.History:
        public |= {
            f"{owner.__name__}.{name}": part for name, part in inspect.getmembers(owner, callable) if name[0] != "_"
        }
    assert [name for name, part in public.items() if not part.__doc__] == []


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize(
    "page", [page for page in sorted(ROOT.glob("docs/*.md")) if blocks(page)], ids=lambda page: page.stem
)
def test_the_manuals_code_runs(page):
    """A page's blocks continue the README's program, unless the page says that its code runs by itself."""
    if page.stem == "sharding" and torch.__version__ < SHARDS_FROM:
        pytest.skip(f"shard needs torch {SHARDS_FROM}")
    readme = [] if "runs by itself" in page.read_text("utf-8") else blocks(ROOT / "README.md")[:1]
    output = run(sys.executable, script("\n".join([*readme, *blocks(page)])))
    if readme:
        assert "valid_loss" in output and Path("run.png").exists()


def test_the_reference_is_current():
    made = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]()
    assert made == (ROOT / "docs/reference.md").read_text("utf-8"), "Run: python docs/make_reference.py"


def test_the_manuals_links_lead_to_files_and_headings():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {name}#{anchor}"


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+)", (ROOT / "README.md").read_text("utf-8")))
    assert linked == {f"docs/{path.name}" for path in (ROOT / "docs").iterdir() if path.suffix in (".md", ".png")}
