"""Writes reference.md from the public names' signatures and docstrings: python docs/make_reference.py

It reads the source and imports nothing of it, so the page is the same with any version of torch.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).with_name("reference.md")
PACKAGE = PAGE.parent.parent / "learnlite"
SECTIONS = {
    "Training": "Learner DataBunch own_share Recorder Interpretation",
    "Losses and metrics": "Mean Sum gather_batch WholeSet accuracy error_rate top_k_accuracy perplexity mae rmse",
    "Built-in callbacks": "Accumulate Checkpoint ClipGrad EarlyStopping EMA MixUp SaveBest Schedule ShowGraph "
    "StopOnNaN MLflowLogger TensorBoard WandbLogger",
    "Writing callbacks and steps": "Callback LearnerCallback Changes log in_caller Step ClosureStep Alternating Turn",
    "Ranks": "World launch setup_distrib teardown_distrib rank_distrib num_distrib rank0_first broadcast "
    "RankFailure DistributedTrainer ParallelTrainer DistributedRecorder",
    "Past runs": "read_history read_metrics plot_metrics plot_ranks History HistoryError",
}
# The documented members of each class. Others are internal, whatever their names.
MEMBERS = {
    "Learner": "fit fit_one_cycle lr_find validate get_preds interpret to_distributed to_parallel to_local to_fp16 "
    "to_bf16 to_fp32 compile split freeze freeze_to unfreeze save load opt opts layer_groups bare_model device "
    "world state",
    "DataBunch": "create",
    "Recorder": "losses val_losses metrics lrs names history plot_losses plot_metrics plot_lr plot",
    "Interpretation": "top_losses confusion_matrix most_confused plot_confusion_matrix plot_top_losses",
    "EMA": "applied reset",
    "Callback": "around",
    "World": "sum any gather broadcast barrier",
    "History": "finished to_pandas",
}
MADE_FOR_YOU = {"History", "Interpretation", "Recorder", "World"}  # their constructors are internal
HEAD = """# Reference

Import any of these names from `learnlite`, except `Interpretation`, which `learn.interpret()` returns.
[Callbacks](callbacks.md#what-a-callback-may-rely-on) lists the attributes that are stable too.

<!-- Written by docs/make_reference.py. To change an entry, change its docstring and run that script. -->"""

Definition = ast.FunctionDef | ast.ClassDef


def definitions(body: list[ast.stmt]) -> dict[str, Definition]:
    """By name, leaving out overloads and the setters of properties."""
    found = [node for node in body if isinstance(node, Definition)]
    return {node.name: node for node in found if not re.search(r"^@(overload|\w+\.setter)$", ast.unparse(node), re.M)}


def modules() -> dict[str, ast.Module]:
    """The module that defines each name."""
    homes = {"Interpretation": "interpret.results"}
    for node in ast.parse((PACKAGE / "__init__.pyi").read_text("utf-8")).body:
        if isinstance(node, ast.ImportFrom):
            homes |= {alias.name: node.module or "" for alias in node.names}
    paths = {name: PACKAGE / f"{home.replace('.', '/')}.py" for name, home in homes.items()}
    return {name: ast.parse(path.read_text("utf-8")) for name, path in paths.items()}


def parameters(node: Definition) -> str | None:
    """What a call takes, without annotations. None for a property, or a class with nothing of its own to pass."""
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    if "property" in decorators:
        return None
    if isinstance(node, ast.FunctionDef):
        for arg in ast.walk(node.args):
            if isinstance(arg, ast.arg):
                arg.annotation = None
        return re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    if init := definitions(node.body).get("__init__"):
        return parameters(init)
    if "dataclass" in decorators or "NamedTuple" in map(ast.unparse, node.bases):
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        return ", ".join("=".join(ast.unparse(part) for part in (f.target, f.value) if part) for f in fields)
    return None


def entry(name: str, node: Definition, level: int) -> Iterator[str]:
    """The heading, signature and docstring of a function or class, and then of its members."""
    yield f"{'#' * level} `{name}`"
    if name not in MADE_FOR_YOU and (taken := parameters(node)) is not None:
        yield "```text\n" + textwrap.fill(f"{name}({taken})", 110, subsequent_indent="    ") + "\n```"
    docstring = ast.get_docstring(node)
    assert docstring, f"{name} has no docstring."
    yield docstring
    for member in MEMBERS.get(name, "").split():
        yield from entry(f"{name}.{member}", definitions(node.body)[member], level + 1)


def alias_entry(name: str, module: ast.Module) -> Iterator[str]:
    """A name that is assigned: a metric made from a function, or a type with a string below it."""
    index = next(i for i, node in enumerate(module.body) if ast.unparse(node).startswith(f"{name} = "))
    value = module.body[index].value
    if isinstance(value, ast.Call):
        yield from entry(name, definitions(module.body)[ast.unparse(value.args[0])], 3)
    else:
        yield f"### `{name}`"
        yield module.body[index + 1].value.value


def reference() -> str:
    """The whole page."""
    homes, parts = modules(), [HEAD]
    missing = homes.keys() - set(" ".join(SECTIONS.values()).split())
    assert not missing, f"Add {sorted(missing)} to SECTIONS in docs/make_reference.py."
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            node = definitions(homes[name].body).get(name)
            parts += entry(name, node, 3) if node else alias_entry(name, homes[name])
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
