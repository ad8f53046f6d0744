"""All that is public is supported for good. public.txt lists it, so that no change to it goes unnoticed.

After an addition, `python tests/test_public.py` writes the list afresh. No line of it may go, or change in a way that
breaks a program.
"""

import ast
import inspect
import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import typer.main
from support import click_table, command, train

import sparseloom as sl
from sparseloom.api import TunedModel
from sparseloom.cli.main import app
from sparseloom.config.job import ColumnSettings, Job, LabelSettings
from sparseloom.models.catalog import BUILT_IN
from sparseloom.serving.app import make_app
from sparseloom.serving.limits import Limits
from sparseloom.tools.tensornet.optimizers import DEFAULTS
from sparseloom.training import user_callbacks

LISTING, SOURCE = Path(__file__).with_name("public.txt"), Path(sl.__file__).parent
MADE_FOR_YOU = (sl.DenseParameter, sl.Model, sl.Table)
EVENTS = (user_callbacks.StepEvent, user_callbacks.ValidationEvent, user_callbacks.CheckpointEvent)


def signature(function):
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))


def members(name, instance):
    """Those that our own classes give it."""
    kinds = [kind for kind in type(instance).__mro__ if kind.__module__.startswith("sparseloom")]
    names = {key for kind in kinds for key in vars(kind)} | set(getattr(instance, "__dict__", ()))
    if isinstance(instance, torch.nn.Module):
        names = (names | {*instance._parameters, *instance._modules}) - {"training", "extra_repr"}
    elif isinstance(instance, torch.optim.Optimizer):
        names -= {"defaults", "param_groups", "state"}
    protocols = {"__contains__", "__enter__", "__getitem__", "__iter__", "__len__"}
    for key in sorted(key for key in names if not key.startswith("_") or key in protocols):
        found = inspect.getattr_static(instance, key, None)
        settable = isinstance(found, property) and found.fset
        yield f"{name}.{key}" + (signature(found) if inspect.isfunction(found) else " (settable)" * bool(settable))


def python(model):
    store = sl.Store()
    table, linear = store.table("t", 1), torch.nn.Linear(1, 1)
    layer = sl.nn.Embedding(table)
    arguments = {
        **dict.fromkeys(("Embedding", "EmbeddingBag", "SequenceEmbedding"), (table,)),
        "EmbeddingBags": ({"t": table},),
        "EmbeddingFields": ([table],),
        "GlobalNorm": (1,),
        "LazySGD": (linear.parameters(),),
        "RemoteUpdater": (linear, store),
        "Seeder": (0,),
        "SparseEmbedding": (1, 1),
        "TableOptimizer": (layer,),
    }
    made = dict(zip(MADE_FOR_YOU, (store.dense("w", [0.0]), model, table), strict=True))
    for prefix, module in {"sl": sl, "sl.init": sl.init, "sl.nn": sl.nn, "sl.optim": sl.optim}.items():
        for key in dir(sl) if module is sl else module.__all__:
            name, value = f"{prefix}.{key}", getattr(module, key)
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
                continue
            yield name + (signature(value) if callable(value) and value not in made else "")
            if inspect.isclass(value):
                yield from members(name, made.get(value) or value(*arguments.get(key, ())))
    yield from members("EmbeddingBags()", sl.nn.EmbeddingBags({"t": table})({"t": [0]}))
    batches = sl.batches({"t": [0]})
    yield from members("batches()", batches)
    yield from members("batches()[]", next(iter(batches)))
    yield from (f"{event.__name__}.{key}" for event in EVENTS for key in event._fields)
    yield from (f"tune().{key}" for key in TunedModel.__annotations__)
    yield from members("Table.counts()", table.counts([0]))
    yield from members("Store.statistics()", sl.nn.GlobalNorm(1).statistics)


def tensornet():
    """From the source, as TensorFlow can't share a process with PyTorch."""
    files = [*(SOURCE / "tensornet" / "_impl").glob("*.py"), *(SOURCE / "tensornet").glob("*.py")]
    trees = {path.stem: ast.parse(path.read_text()) for path in files}

    def exported(module):
        [names] = (node.value for node in trees[module].body if ast.unparse(node).startswith("__all__"))
        return ast.literal_eval(names)

    def find(module, name):
        for node in trees[module].body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
                return module, node
            if isinstance(node, ast.ImportFrom) and name in (each.name for each in node.names):
                return find(node.module.rpartition(".")[2], name)
        raise LookupError(name)

    def arguments(function):
        for each in ast.walk(function.args):
            if isinstance(each, ast.arg):
                each.annotation = None
        return f"({re.sub(r'^(self|cls)(, )?', '', ast.unparse(function.args))})"

    def methods(module, kind):
        found = {}
        for base in (base for base in kind.bases if isinstance(base, ast.Name)):
            found |= methods(*find(module, base.id))
        return found | {node.name: node for node in kind.body if isinstance(node, ast.FunctionDef)}

    for module in exported("__init__"):
        for key in exported(module):
            name, (home, node) = f"tn.{module}.{key}", find(module, key)
            own = methods(home, node) if isinstance(node, ast.ClassDef) else {"__init__": node}
            fields = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]  # A dataclass's.
            yield name + (arguments(own["__init__"]) if "__init__" in own else f"({', '.join(fields)})")
            yield from (f"{name}.{key}{arguments(own[key])}" for key in sorted(own) if not key.startswith("_"))
    for kind, defaults in DEFAULTS.items():
        yield from (f"tn.core {kind} {key} = {value}" for key, value in defaults.items())


def commands(name, node):
    for each in node.params:
        spellings = "/".join([*each.opts, *each.secondary_opts]) if each.param_type_name == "option" else each.metavar
        default = "" if each.default in (None, False, "") else f" = {each.default}"
        yield f"{name} {spellings}" + (" (required)" if each.required else default)
    for key, child in getattr(node, "commands", {}).items():
        yield from commands(f"{name} {key}", child)


def settings():
    for section, kind in {"": Job, "[columns.NAME] ": ColumnSettings, "[labels.NAME] ": LabelSettings}.items():
        yield from (f"config {section}{key}" for key in sorted(kind.model_fields))
    yield from (f"model {name}" for name in BUILT_IN)
    variables = {name for path in SOURCE.rglob("*.py") for name in re.findall(r'"(SPARSELOOM_\w+)"', path.read_text())}
    yield from (f"variable {name}" for name in sorted(variables))


def http():
    described = make_app(SimpleNamespace(shards=None), Limits())._app.openapi()
    for path, methods in described["paths"].items():
        for method, route in methods.items():
            body = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            yield f"{method.upper()} {path}({', '.join(body.get('properties', ()))}) -> {', '.join(route['responses'])}"
    for name, schema in described["components"]["schemas"].items():
        yield from (f"answer {name}.{key}" for key in schema["properties"])


def outputs(run):
    summary = json.loads(command("inspect", run, "--json"))
    printed = {
        "inspect": summary,
        "inspect tables.NAME": summary["tables"]["user"],
        "inspect checkpoints[]": summary["checkpoints"][0],
        "diff": json.loads(command("diff", run, run, "--json")),
        "eval": sl.load(run).evaluate(click_table(50)),
    }
    return [f"json {name} {key}" for name, keys in printed.items() for key in sorted(keys)]


def surface(run):
    model = train(click_table(100), epochs=1, out=run)
    parts = (python(model), tensornet(), commands("sparseloom", typer.main.get_command(app)), settings(), http())
    return [line for part in (*parts, outputs(run)) for line in part]


def test_the_surface_is_as_listed(tmp_path):
    listed, found = set(LISTING.read_text().splitlines()), set(surface(tmp_path))
    assert not sorted(listed - found), "These have gone or changed, which may break a program."
    assert not sorted(found - listed), "These are new. Make them private, or run: python tests/test_public.py"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        LISTING.write_text("\n".join(surface(folder)) + "\n")
