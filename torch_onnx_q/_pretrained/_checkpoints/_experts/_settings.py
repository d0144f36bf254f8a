"""Quantization settings choose layers by their names in the checkpoint. These functions add the names in the model."""

import re
from collections.abc import Mapping
from typing import Any


def add_names(settings: dict[str, Any], stored_as: Mapping[str, str]) -> None:
    """Add to each list of layers those that it has chosen under the name in `stored_as`."""
    moved = {path: stored for path, stored in stored_as.items() if path != stored}
    if settings.get("quant_method") == "compressed-tensors":
        groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]
        for targets in (settings.get("ignore") or [], *(group["targets"] for group in groups)):
            targets += sorted({new for target in targets for new in _for_compressed_tensors(target, moved)})
    elif lists := settings.get("modules_in_block_to_quantize"):
        ends = tuple(name for names in lists for name in names)
        lists.append([path for path, stored in moved.items() if stored.endswith(ends)])
    for names in filter(None, map(settings.get, ("llm_int8_skip_modules", "modules_to_not_convert"))):
        names += [path for path, stored in moved.items() if any(f".{name}." in f".{stored}." for name in names)]


def _for_compressed_tensors(target: str, moved: Mapping[str, str]) -> list[str]:
    """Return the further targets. One pattern serves all experts if it can, as each layer is tried on each."""
    from compressed_tensors.utils import match_name

    paths = [
        path
        for path, stored in moved.items()
        if match_name(stored, target) or (stored.endswith("_proj") and match_name(stored.rpartition(".")[0], target))
        if not match_name(path, target)
    ]
    if not target.startswith("re:"):
        return paths
    left_out = set(map(_for_any_expert, moved.keys() - set(paths)))
    patterns = (re.escape(path) if _for_any_expert(path) in left_out else _for_any_expert(path) for path in paths)
    return [f"re:{pattern}$" for pattern in patterns]


def _for_any_expert(path: str) -> str:
    return re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(path))
