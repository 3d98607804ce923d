"""Turns the merged tree into the models' input, and gathers what is wrong with it."""

from collections.abc import Iterable
from typing import Any

from di_mcp.config.merge.clients import ClientResolver
from di_mcp.config.merge.values import ValueResolver
from di_mcp.config.models.client import NO_SERVER
from di_mcp.config.problems import Hints, Problem
from di_mcp.config.shapes import Shape
from di_mcp.config.sources.environment import ClientRepair
from di_mcp.config.sources.formats.names import names_in
from di_mcp.config.sources.variables import Variables
from di_mcp.config.tree import Table
from di_mcp.errors import list_names


class Resolver:
    """Resolves one tree.

    Attributes:
        origins: Where each key that was kept came from.
        problems: What is wrong so far.
    """

    def __init__(
        self,
        root: Shape,
        variables: Variables,
        problems: Iterable[Problem] = (),
        repair: ClientRepair | None = None,
    ) -> None:
        self._root = root
        self._values = ValueResolver(root, variables, problems)
        self._clients = ClientResolver(root, self._values, repair)
        self._hints = Hints()
        self.origins = self._values.origins
        self.problems = self._values.problems

    def resolve(self, tree: Table) -> dict[str, Any]:
        values = {}
        for key, value in tree.items():
            self.origins[key,] = tree.origins[key]
            if key == "clients" and isinstance(value, Table):
                values[key] = self._clients.resolve(tree)
            elif key == "defaults" and isinstance(value, Table):
                values[key] = self._values.resolve_leniently(value, (key,))
            elif value is not None or key not in self._root.fields:
                values[key] = self._values.resolve(value, (key,), tree.origins[key])
        self._check_toolsets(values)
        return values

    def add_problems(self, found: Iterable[Problem]) -> None:
        """Add the models' complaints, except those that follow from one already made."""
        known = {each.path for each in self.problems if each.path and not each.cause.startswith(NO_SERVER)}
        found = list(found)
        in_defaults = {
            (problem.path[1:], problem.cause) for problem in found if problem.path[:1] == ("defaults",)
        }
        for problem in found:
            follows = any(problem.path[: length + 1] in known for length in range(len(problem.path)))
            if not follows and not (problem.client and (problem.path[2:], problem.cause) in in_defaults):
                self._values.report(problem.cause, problem.path, problem.fix)

    def _check_toolsets(self, values: dict[str, Any]) -> None:
        toolsets, clients = values.get("toolsets"), values.get("clients", {})
        if not isinstance(toolsets, dict) or not isinstance(clients, dict):
            return
        for name, toolset in toolsets.items():
            members = toolset.get("clients") if isinstance(toolset, dict) else None
            for member in names_in(members):
                if isinstance(member, str) and member != "local" and member not in clients:
                    cause = f"no client is called {member!r}.{self._hints.did_you_mean(member, clients)}"
                    fix = f"Use one of: {list_names([*clients, 'local'])}."
                    self._values.report(cause, ("toolsets", name, "clients"), fix)
