"""A command for each declared analysis. Its flags are the Python options, with hyphens."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import cyclopts

from unpooled.analyses import DECLARATIONS
from unpooled.analyses.declaration import Declaration, Parameter
from unpooled.cli.app import app
from unpooled.cli.data import Data, Files
from unpooled.cli.options import PrivacyOptions, SensitivityOptions, SolverOptions
from unpooled.cli.output import Output, rounds
from unpooled.errors import InputError


def _names(given: tuple[str, ...]) -> list[str]:
    """Commas part plain names. Where there are brackets or quotes, they may belong to one expression."""
    return [name.strip() for each in given for name in ([each] if {*each} & {*"([`'\""} else each.split(","))]


def _grid(text: str) -> int | list[float]:
    try:
        return [*map(float, text.rstrip(",").split(","))] if "," in text else int(text)
    except ValueError:
        raise InputError(f"--grid takes a whole number, or times with commas, not {text!r}.") from None


class _Form(NamedTuple):
    """What the command line holds for an option, and what turns that into Python's value."""

    type: Any
    convert: Callable[[Any], Any] = lambda value: value


_GROUPS = {
    "sensitivity": _Form(SensitivityOptions, SensitivityOptions.asked),
    "solver": _Form(SolverOptions, SolverOptions.fedavg),
    "privacy": _Form(PrivacyOptions, PrivacyOptions.privacy),
}
_FORMS = {"text": _Form(str), "names": _Form(tuple[str, ...], _names), "grid": _Form(str, _grid), **_GROUPS}


def _form(parameter: Parameter) -> _Form:
    """The analysis checks a choice itself, so that Python and the command give one message."""
    return _FORMS.get(parameter.option.form) or _Form(str if parameter.choices else parameter.type)


def _flag(name: str, parameter: Parameter) -> inspect.Parameter:
    option, kind, default = parameter.option, _form(parameter).type, parameter.default
    if option.form in _GROUPS:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=kind(), annotation=kind)
    choices = f" One of {', '.join(parameter.choices)}." if parameter.choices else ""
    negative = f"--no-{name}" if default is True else ()
    details = cyclopts.Parameter(help=option.help + choices, alias=option.alias, negative=negative)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, details]
    )


def _command(declaration: Declaration) -> Callable[..., None]:
    def command(*files: Files, data: Data = Data(), output: Output = Output(), **given: Any) -> None:
        with rounds():
            options = {
                name: _form(declaration.parameters[name]).convert(each) for name, each in given.items()
            }
            result = declaration.function(data.open(files), **options)
        output.show(result)

    files, data, output, _ = inspect.signature(command).parameters.values()
    flags = [files, *(_flag(*each) for each in declaration.parameters.items()), data, output]
    command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in flags}
    command.__name__, command.__doc__ = declaration.name, declaration.summary
    return command


for _declaration in DECLARATIONS.values():
    if _declaration.command is not None:
        app.command(_command(_declaration), sort_key=_declaration.command)
