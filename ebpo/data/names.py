"""Column name matching, for datasets and for policy inputs."""

import unicodedata
from collections.abc import Sequence

from ebpo.errors import UserError, make_unknown_name_error


def normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_column(requested: str, names: Sequence[str], origin: str) -> str:
    """Return the matching name. Case matters only if two names differ in nothing else."""
    matches = [name for name in names if normalize_name(name) == normalize_name(requested)]
    if not matches:
        reason = make_unknown_name_error("column", requested, filter(None, names))
        raise UserError(f"{origin}: {reason}")
    if len(matches) > 1:
        matches = [name for name in matches if name.strip() == requested.strip()]
    if len(matches) != 1:
        raise UserError(f"{origin} has more than one column named {requested!r}")
    return matches[0]
