"""Every option shows in an editor with a real type, and its class's docstring describes it."""

import inspect
import re
import typing

import pytest

import streambatch as sb

EXPORTED = [getattr(sb, name) for name in sb.__all__]
TRANSFORMS = [kind for kind in EXPORTED if isinstance(kind, type) and issubclass(kind, sb.Transform)]
FIELDS = [kind for kind in EXPORTED if isinstance(kind, type) and issubclass(kind, sb.Field)]
LIMITS = [getattr(sb.limits, name) for name in sb.limits.__all__]
CLASSES = [sb.BatchDataset, sb.Loader, sb.Chunking, sb.RandomCrop, sb.Packing, sb.Source, *FIELDS, *LIMITS, *TRANSFORMS]


def options_of(kind):
    """Each option's type, or None if it has none. `**options` stands for the keys that it unpacks."""
    hints = typing.get_type_hints(kind.__init__)
    options = {}
    for name, parameter in list(inspect.signature(kind.__init__).parameters.items())[1:]:
        hint = hints.get(name)
        if parameter.kind is not parameter.VAR_KEYWORD:
            options[name] = hint
        elif typing.get_origin(hint) is typing.Unpack:
            options.update(typing.get_type_hints(*typing.get_args(hint)))
        else:
            options[f"**{name}"] = None
    return options


def holds_any(hint):
    if isinstance(hint, list):  # The arguments of a Callable.
        return any(map(holds_any, hint))
    if getattr(typing.get_origin(hint), "__module__", None) == "numpy":  # Its own shapes and precisions are Any.
        return False
    return hint is typing.Any or any(map(holds_any, typing.get_args(hint)))


@pytest.mark.parametrize("kind", CLASSES)
def test_every_option_has_a_real_type(kind):
    options = options_of(kind)
    assert options
    assert [name for name, hint in options.items() if hint in (None, object) or holds_any(hint)] == []


@pytest.mark.parametrize("kind", CLASSES)
def test_the_docstring_names_every_option(kind):
    quoted = re.findall(r"`(\w+)`", kind.__doc__)
    listed = ", ".join(re.findall(r"^ +([\w, ]+):", kind.__doc__, re.MULTILINE)).split(", ")
    assert [name for name in options_of(kind) if name not in quoted + listed] == []
