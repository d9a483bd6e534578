"""Finds the objects that a call may read or write, before it can.

No hook sees a read of a Python value. But a function gets to an object only by the names in its
bytecode. So as each function starts, its names widen the search from the objects that are known.
That may find more than is read, which at worst costs a trace.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any

from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.capture.python import chance
from tilegrad_compiler.capture.python.bytecode import BY_NAME, End, Usage, usage_of
from tilegrad_compiler.capture.python.holders import GLOBALS
from tilegrad_compiler.capture.python.libraries import Scrutiny, scrutiny_of
from tilegrad_compiler.capture.python.reach import Reach, line_of

_BUILTINS = vars(builtins)
_ORIGINALS = dict(_BUILTINS)
_GIVING_SYMBOLS = frozenset({"item", "len", "numel", "shape", "size", "stride", "tolist"})


class Watcher:
    """A profile function."""

    def __init__(self, tensor_type: type, number_types: tuple[type, ...]) -> None:
        self.reach, self._number_types = Reach(tensor_type), number_types
        self.cause: chance.Cause | None = None
        """The first thing that the call did which the next may do otherwise."""
        self.unguarded: dict[str, str] = {}
        """The names of attributes that no guard sees, each with its path."""
        self.builtins: Mapping[str, Any] = {}
        """What takes the place of built-in functions while the hook is on."""
        self.type_test = ""
        """Where Python may have told a symbol from a number by its class."""
        self.is_watching = False
        self._muted_by: FrameType | None = None
        self._outer: Any = None

    def add_root(self, value: Any, path: str) -> None:
        """`value` must be older than the call."""
        with self.running(False):
            self.reach.pin(value, path, "")
            self.reach.search()

    def note_chance(self, what: str, location: str = "") -> None:
        """Makes every call trace anew."""
        self.cause = self.cause or chance.Cause(what, location or current_origin({}).source)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._outer, self.is_watching = sys.getprofile(), True
        try:
            self._switch(self)
            yield
            if sys.getprofile() is not self:
                self.note_chance("a profiler is switched")
        finally:
            self.is_watching = False
            self._switch(self._outer if callable(self._outer) else None)
            getattr(self._outer, "enable", bool)()  # cProfile's cannot be set from Python
        reach = self.reach
        for generator, (state, location) in reach.generators.items():
            if chance.state_of(generator) != state:
                named = next(iter(reach.uses.get("random", {}).values()), "")
                library = type(generator).__module__.partition(".")[0]
                self.note_chance(f"numbers are drawn from {library}", location or named)
        for name, path in self.unguarded.items():
            for location in reach.uses.get(name, {}).values():
                self.note_chance(f"{path} is read", location)
        for code, cause in reach.iterators.items():
            if code is None or code in reach.started:
                self.note_chance(*cause)

    @property
    def is_reversible(self) -> bool:
        """Whether the call has used no iterator, which could not be put back."""
        return not any(code is None or code in self.reach.started for code in self.reach.iterators)

    def taking_back(self) -> Callable[[], bool]:
        """What puts the generators back, if the call is reversible."""
        reach, is_possible = self.reach, self.is_reversible
        states = {generator: state for generator, (state, _) in reach.generators.items()}

        def take_back() -> bool:
            for generator, state in states.items() if is_possible else ():
                if chance.state_of(generator) != state:
                    chance.restore(generator, state)
            return is_possible

        return take_back

    @contextmanager
    def running(self, is_on: bool) -> Iterator[None]:
        """The hook slows all Python, so it rests in the recorder's own long stretches."""
        before = sys.getprofile()
        if (
            not self.is_watching
            or before is (self if is_on else None)
            or before not in (self, None)
        ):
            yield
            return
        try:
            self._switch(self if is_on else None)
            yield
        finally:
            self._switch(before)

    def _switch(self, hook: Any) -> None:
        for name, ours in self.builtins.items():
            _BUILTINS[name] = ours if hook is self else _ORIGINALS[name]
        sys.setprofile(hook)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._muted_by:
            if frame is self._muted_by and event == "return":
                self._muted_by = None
        elif event == "call":
            if frame.f_code not in self.reach.started:
                self._start(frame)
            if (usage := self.reach.started.get(frame.f_code)) and usage.has_open_access:
                self._open(frame, usage)
        elif event == "c_call" and (usage := self.reach.started.get(frame.f_code)):
            if usage.has_named_access and argument.__name__ in BY_NAME:
                self._name_variables(frame)
            elif chance.is_unrepeatable(argument, frame) and not _is_for_pytorch(frame):
                self.note_chance(f"{argument.__qualname__}() is called", _users_line(frame))
        elif event == "return" and (usage := self.reach.started.get(frame.f_code)):
            self._note_type_tests(frame, usage)
        if type(self._outer) is FunctionType:
            self._outer(frame, event, argument)

    def _start(self, frame: FrameType) -> None:
        reach, code, table = self.reach, frame.f_code, frame.f_globals
        if (scrutiny := scrutiny_of(table.get("__name__"))) is Scrutiny.MUTED:
            self._muted_by = frame
            return
        if scrutiny is Scrutiny.NONE:
            reach.start(code, None)
            return
        usage, is_users = usage_of(code), scrutiny is Scrutiny.FULL
        caller = "" if is_users else _users_line(frame)
        usage = usage if is_users else usage._replace(type_tests={})
        reach.start(
            code, usage._replace(has_open_access=False) if scrutiny is Scrutiny.LAYERS else usage
        )
        for (name, use), line in {(code.co_name, ()): 0, **usage.attributes}.items():
            reach.name(name, use, caller or line_of(code, line))
        for (name, use), line in usage.globals.items():
            if is_users:
                reach.read(reach.holder(table, GLOBALS, "", ""), name, use, line_of(code, line))
                if getattr(table.get(name), "__self__", None) is chance.NUMPYS:
                    reach.name("random", (End.STORE,), line_of(code, line))
            elif name.startswith("_global_"):  # the hooks on all modules
                reach.pin(table.get(name), name, caller)
        for name in usage.imports if is_users else ():
            reach.pin(sys.modules.get(name), name, line_of(code))
        reach.search()

    def _open(self, frame: FrameType, usage: Usage) -> None:
        """Any attribute may be read of what the function is given or names."""
        reach, location, opened = self.reach, _users_line(frame), (End.OPEN,)
        for name, value in frame.f_locals.items():
            if id(value) in reach.known:
                reach.add(value, name, location, opened)
        for name, use in usage.attributes:
            reach.name(name, use or opened, location)
        if holder := reach.holders.get((id(frame.f_globals), GLOBALS)):
            names = frame.f_code.co_names
            for name in holder.contents if "globals" in names else names:
                reach.read(holder, name, opened, location)
        reach.search()

    def _note_type_tests(self, frame: FrameType, usage: Usage) -> None:
        for name, line in usage.type_tests.items():
            held = frame.f_locals.get(name)
            items = held if isinstance(held, (list, tuple)) else [held]
            gives_symbols = name in _GIVING_SYMBOLS and name not in frame.f_locals
            if gives_symbols or any(type(x) in self._number_types for x in items):
                self.type_test = line_of(frame.f_code, line)

    def _name_variables(self, frame: FrameType) -> None:
        for text in frame.f_locals.values():
            if type(text) is str and not self.reach.is_loaded(text):
                self.reach.name(text, (), _users_line(frame))
        self.reach.search()


def _users_line(frame: FrameType | None) -> str:
    while frame and scrutiny_of(frame.f_globals.get("__name__")) is not Scrutiny.FULL:
        frame = frame.f_back
    return line_of(frame.f_code, frame.f_lineno) if frame else ""


def _is_for_pytorch(frame: FrameType) -> bool:
    """It takes names from `uuid`, for example, which change no result."""
    while (library := frame.f_globals.get("__name__", "").split(".")[0]) in sys.stdlib_module_names:
        if not frame.f_back:
            break
        frame = frame.f_back
    return bool(library == "torch")
