"""The bases of our pydantic models."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_snake


class Model(BaseModel):
    """Its validator is built at its first use, since most processes use few of them."""

    model_config = ConfigDict(defer_build=True)


class Tagged(Model):
    """Its JSON says what it is, so that one file or stream can carry several kinds.

    A subclass gets a field `type`, which is its name in snake case unless it gives a `tag`.
    """

    if TYPE_CHECKING:
        type: str = ""

    def __init_subclass__(cls, tag: str | None = None) -> None:
        cls.type = tag or to_snake(cls.__name__)
        cls.__annotations__["type"] = Literal[cls.type]

    @classmethod
    def kinds(cls) -> list[Any]:
        """Its subclasses so far that have none of their own."""
        return [kind for each in cls.__subclasses__() for kind in each.kinds() or [each]]
