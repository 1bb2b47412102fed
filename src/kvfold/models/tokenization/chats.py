"""`Chat`: everything that a chat template is given."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Chat:
    messages: Messages
    tools: Sequence[Mapping[str, Any]] = ()
    """Each function's name, description and parameters."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def parts(self) -> Messages:
        """All that the user wrote: the messages, and one more that holds the tools and the variables."""
        return [*self.messages, {"role": "system", "tools": list(self.tools), "variables": dict(self.variables)}]

    def with_parts(self, parts: Messages) -> Self:
        *messages, rest = parts
        return dataclasses.replace(self, messages=messages, tools=rest["tools"], variables=rest["variables"])
