"""The public interface of whichever fedpareto is imported, as plain tables."""

import importlib
import inspect
from pathlib import Path

import typer

import fedpareto
from fedpareto.commands import app
from fedpareto.core.settings.explain import keys_of
from fedpareto.strategies import min_norm

MODULES = ("", ".pareto", ".strategies", ".client", ".server")


def names():
    """Each public function and class, with its parameters."""
    found = {}
    for module in (importlib.import_module(f"fedpareto{name}") for name in MODULES):
        for name in module.__all__:
            own = getattr(module, name)
            bound = own.__init__.__get__(own) if inspect.isclass(own) else own
            found[f"{module.__name__}.{name}"] = _parameters(bound)
    return found


def attributes(folder):
    """What a run and a min-norm solution offer; a method comes with its parameters."""
    found = {}
    for kind, own in (("Run", fedpareto.load(folder)), ("min_norm()", min_norm([[1.0]]))):
        for name in dir(own):
            if not name.startswith("_") and not hasattr(tuple, name):
                value = getattr(own, name)
                found[f"{kind}.{name}"] = _parameters(value) if inspect.ismethod(value) else []
    return found


def commands():
    """Each command, with its arguments and its flags."""
    root = typer.main.get_command(app)
    every = {"fedpareto": root} | {f"fedpareto {name}": own for name, own in root.commands.items()}
    return {name: list(_flags(command)) for name, command in every.items()}


def keys(among=None):
    """Each key of an experiment that is no table, with its default."""
    paths = list(keys_of(fedpareto.Experiment))
    tables = {path[:at] for path in paths for at in range(len(path))}
    dotted = {".".join(path): path for path in paths if path not in tables}
    return {key: _default(*path) for key, path in dotted.items() if not among or key in among}


def _parameters(function):
    described = []
    for own in inspect.signature(function).parameters.values():
        variadic = own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
        named = own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY)
        default = "optional" if variadic else "required"
        if own.default is not own.empty:
            default = repr(own.default)
        described.append([own.name if named else "", own.kind.name.lower(), default])
    return described


def _flags(command):
    for own in command.params:
        default = "required" if own.required else str(own.default)
        if own.param_type_name == "argument":
            yield ["", "var_positional" if own.nargs < 0 else "positional_only", default]
        elif not own.hidden:
            kind = "switch" if own.is_flag else "repeatable" if own.multiple else "value"
            yield from ([flag, kind, default] for flag in own.opts)


def _default(*path):
    if path[0] == "objectives":
        table = {"source": "table", "features": ["x"], "clients": 2}
        spelt = {"factory": "own:loss"} if path[-1] == "kind" else {"kind": "binary"}
        holder = fedpareto.Experiment(data=table, objectives={"y": "binary", "z": spelt})
        holder = holder.objectives["z"]
    elif path[1:]:
        holder = getattr(fedpareto.Experiment(**{path[0]: {}}), path[0])
    else:
        holder = fedpareto.Experiment()
    value = getattr(holder, "lambda_" if path[-1] == "lambda" else path[-1])
    return "the working directory" if path == ("base_dir",) and _is_here(value) else value


def _is_here(folder):
    return Path(folder).samefile(".")
