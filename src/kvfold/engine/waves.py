"""Holds back some of a request's choices, so that one client cannot take all the running slots."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from kvfold.engine.request import Request


class _Choice(Protocol):
    @property
    def request(self) -> Request: ...


C = TypeVar("C", bound=_Choice)


@dataclass
class _Group(Generic[C]):
    held: deque[C]
    started: list[C] = field(default_factory=list)


class Waves(Generic[C]):
    """A request gets at most half of the slots that other requests leave, and always one. It is not thread-safe."""

    def __init__(self) -> None:
        self._groups: list[_Group[C]] = []

    @property
    def held(self) -> list[C]:
        return [choice for group in self._groups for choice in group.held]

    def add(self, choices: Iterable[C]) -> None:
        """Hold the choices of one request."""
        self._groups.append(_Group(deque(choices)))

    def remove(self, choice: C) -> bool:
        """Stop holding a choice. Returns False if it was not held."""
        for group in self._groups:
            if choice in group.held:
                group.held.remove(choice)
                return True
        return False

    def release(self, free_slots: int) -> list[C]:
        """Return the choices to start now. `free_slots` are those that no request runs in or waits for."""
        released = []
        for group in self._groups:
            group.started = [choice for choice in group.started if not choice.request.done]
            while group.held and (not group.started or len(group.started) + 1 <= free_slots - 1):
                group.started.append(choice := group.held.popleft())
                released.append(choice)
                free_slots -= 1
        self._groups = [group for group in self._groups if group.held]
        return released
