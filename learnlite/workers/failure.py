"""A worker's exception, carried to the parent as itself."""

import io
import pickle
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle

from ..distributed.comm.transport import RankFailure


class RemoteTraceback(Exception):
    """Shown as the cause of an exception that was raised on a rank."""


@dataclass
class Failure:
    """`forms` are pickles of the exception and of its class, for as far as they can be pickled."""

    forms: list[bytes]
    message: str
    trace: str
    secondary: bool  # it only reports another rank's failure

    @classmethod
    def of(cls, error: BaseException, known: list[Any]) -> "Failure":
        """In the worker. Classes among `known` are the parent's own, and go by their place in it."""
        places = {id(obj): place for place, obj in enumerate(known)}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, obj: Any) -> int | None:
                return places.get(id(obj))

        forms = []
        for form in error, type(error):
            with suppress(Exception):
                Pickler(stream := io.BytesIO()).dump(form)
                forms.append(stream.getvalue())
        return cls(forms, str(error), "".join(traceback.format_exception(error)), isinstance(error, RankFailure))

    def rebuild(self, rank: int, known: list[Any]) -> BaseException:
        """In the parent: an exception of the same type, which names the rank and has its traceback."""

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return known[place]

        error: BaseException = RuntimeError(self.message)
        for form in self.forms:
            with suppress(Exception):  # unpickling calls the constructor, which may want other arguments
                found: Any = Unpickler(io.BytesIO(form)).load()
                error = found if isinstance(found, BaseException) else found.__new__(found, self.message)
                if str(error) == self.message:
                    break
        if error.args == (self.message,) and isinstance(error, Exception) and not self.secondary:
            error.args = (f"{self.message} (on rank {rank})",)
        else:
            error.add_note(f"Raised on rank {rank}.")
        error.__cause__ = RemoteTraceback(f"on rank {rank}\n\n{self.trace}")
        return error
