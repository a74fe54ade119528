"""Imports the classes that a user names: a graph layer, or a graph builder."""

import pkgutil
import sys

from graphdst_jax.errors import UserError, prefix_errors


def import_class(name: str, role: str) -> type:
    """Import `module:Class`. The name must come from the user, never from a stored model."""
    if "" not in sys.path:
        sys.path.append("")  # the working directory, which an installed command does not search
    with prefix_errors(f"the {role} {name}", ImportError, AttributeError, ValueError, SyntaxError):
        try:
            found = pkgutil.resolve_name(name)
        except ModuleNotFoundError as error:
            raise UserError(f"{error}; name a file under the working directory as directory.file:Class") from error
        if not isinstance(found, type):
            raise UserError("it is not a class")
    return found
