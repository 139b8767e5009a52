"""What the rows of a comparison are called."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_atlas.errors import InputError
from lightning_atlas.reporting.compare.groups import Group, grouped


def without_shared_settings(groups: Sequence[Group]) -> list[Group]:
    """Where experiments are compared, their labels leave out the overrides that all have."""
    if len({group.label for group in groups}) == 1:
        return list(groups)

    def is_shared(word: str) -> bool:
        key = word.partition("=")[0]
        values = {group.runs[0].settings.get(key) for group in groups}
        return len(values) == 1 and all(word in group.words for group in groups)

    shared = tuple(filter(is_shared, groups[0].words))
    return [replace(group, shared=shared) for group in groups]


def renamed(groups: Sequence[Group], names: Sequence[Sequence[str]]) -> list[Group]:
    """`names` holds pairs of a row's label and its new name."""
    new: dict[str, str] = {}
    for old, name in names:
        if not name.strip():
            raise InputError(f"--rename gives {old!r} an empty name. Give it a word or more.")
        new |= {group.full_label: name.strip() for group in groups_called(old, groups, "--rename")}
    result = [replace(group, name=new.get(group.full_label)) for group in groups]
    for alike in grouped(result, lambda group: (group.section, group.label)):
        if len({group.full_label for group in alike}) > 1:
            raise InputError(
                f"Two rows would be called {alike[0].label!r}. Give each its own name."
            )
    return result


def groups_called(label: str, groups: Sequence[Group], flag: str) -> list[Group]:
    """A row answers to its label as shown, and to its recipe with its own or all its overrides."""
    typed = label.split()
    shown = [group for group in groups if group.label.split() == typed]
    found = shown or [g for g in groups if typed in (g.short_label.split(), g.full_label.split())]
    if not found:
        known = ", ".join(dict.fromkeys(repr(group.label) for group in groups))
        raise InputError(f"{flag}: no row is called {label!r}. The rows are {known}.")
    return found
