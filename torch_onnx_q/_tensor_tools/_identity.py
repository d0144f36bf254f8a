"""`ByIdentity` is a map whose keys are compared by identity, as tensors must be."""

from typing import Generic, TypeVar

Value = TypeVar("Value")


class ByIdentity(Generic[Value]):
    """This map holds its keys, so that no other object can come to have their ids."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, Value]] = {}

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __getitem__(self, key: object) -> Value:
        _, value = self._entries[id(key)]
        return value

    def __setitem__(self, key: object, value: Value) -> None:
        self._entries[id(key)] = key, value

    def get(self, key: object) -> Value | None:
        return self[key] if key in self else None  # noqa: SIM401

    def setdefault(self, key: object, value: Value) -> Value:
        _, value = self._entries.setdefault(id(key), (key, value))
        return value
