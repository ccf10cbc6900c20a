"""YAML as cassettes hold it, loaded as plain data: no tag runs code, and no alias runs away."""

from base64 import b64decode
from typing import Any

import yaml

from warmfront.apis.fields import RecordError

MAX_DEPTH = 200
MAX_ALIASED_CHARACTERS = 50_000_000


class _Loader(yaml.CSafeLoader):
    pass


def _plain(loader: _Loader, _tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return node.value


# Old cassettes tag values with Python and Ruby classes, and Ruby spells `!!binary` with one mark.
_Loader.add_multi_constructor("", _plain)
_Loader.add_constructor("!binary", lambda _, node: b64decode(node.value))
# Bodies were JSON, which has no dates.
for _name in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_name}", lambda _, node: node.value)


def parse_yaml(data: bytes) -> list[Any]:
    """Every document in the text."""
    try:
        _check_size(data)
        return list(yaml.load_all(data, _Loader))
    except yaml.MarkedYAMLError as error:
        where = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RecordError(f"not valid YAML{where}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, TypeError, KeyError) as error:
        raise RecordError(f"not valid YAML: {str(error).splitlines()[0]}") from None


def _check_size(data: bytes) -> None:
    """libyaml builds nodes by recursion in C, so depth is checked on its flat events first."""
    size = aliased = 0
    anchored_sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, _Loader):
        size += 1
        if isinstance(event, yaml.ScalarEvent):
            size += len(event.value)
            anchored_sizes[event.anchor] = len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            # Until it ends, an alias to it would be a cycle.
            anchored_sizes[event.anchor] = MAX_ALIASED_CHARACTERS + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored_sizes[anchor] = size - start
        elif isinstance(event, yaml.AliasEvent):
            size += anchored_sizes.get(event.anchor, 0)
            aliased += anchored_sizes.get(event.anchor, 0)
        if len(opened) > MAX_DEPTH:
            raise RecordError(f"YAML nested more than {MAX_DEPTH} deep")
        if aliased > MAX_ALIASED_CHARACTERS:
            raise RecordError(
                f"YAML aliases that repeat over {MAX_ALIASED_CHARACTERS:,} characters"
            )
