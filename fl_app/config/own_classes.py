"""Which dotted names are fl-app's own, and so may be imported without being trusted."""

from pkgutil import resolve_name

OWN_PACKAGES = ("fl_app.jobs.", "fl_app.tasks.", "fl_app.learners.")


def is_own_class(target: str) -> bool:
    """Whether a dotted name is that of one of fl-app's own tasks, models or learners."""
    if not target.startswith(OWN_PACKAGES):
        return False
    try:
        found = resolve_name(target)
    except (ImportError, AttributeError, ValueError):
        return False
    # A name can also reach whatever one of our modules has imported.
    return isinstance(found, type) and f"{found.__module__}.{found.__qualname__}" == target
