"""A program's plan, in the forms of `snug dump`."""

import html
import json
import os
from ctypes import byref, c_char_p
from typing import Any

from ._graph import Compiled, Graph
from ._library import DumpOptions, call, library


class Plan:
    """Prints as text, and shows as a page in a notebook."""

    def __init__(self, graph: Graph, compiled: Compiled) -> None:
        self._graph, self._compiled = graph, compiled

    def _describe(self, **fields: bytes) -> str:
        text = c_char_p()
        with self._graph.lock:
            self._graph.specialise(self._compiled.shapes, self._compiled.values)
            options = DumpOptions(title=os.fsencode(self._graph.title), graph=self._graph.handle, **fields)
            call(library.snug_dump, self._compiled.handle, byref(options), byref(text))
        try:
            return (text.value or b"").decode()
        finally:
            library.snug_text_free(text)

    def dump(self, format: str = "text") -> str:
        """The plan as text, json, csv, dot or html."""
        return self._describe(format=format.encode())

    def why(self, tensor: str) -> str:
        """Where a tensor lives, what it aliases, and why it is or is not in place."""
        return self._describe(why=os.fsencode(tensor))

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.dump("json"))

    def __repr__(self) -> str:
        return self.dump()

    def _repr_html_(self) -> str:
        page = html.escape(self.dump("html"))
        return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="width:100%;height:48em;border:0"></iframe>'
