"""Choosing which of a test's cases run in the quick suite, in CI, and before a release."""

import pytest


def quick_only(values, quick):
    """Parameters of which all but those in `quick` are slow."""
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


def for_release(values, later):
    """Parameters of which those in `later` run only before a release."""
    return [pytest.param(value, marks=pytest.mark.release) if value in later else value for value in values]


def selected(request, name):
    """The values of a parameter in the tests of this module that will run, for a fixture that prepares them all."""
    items = (item for item in request.session.items if item.module is request.module and hasattr(item, "callspec"))
    return list(dict.fromkeys(item.callspec.params[name] for item in items if name in item.callspec.params))
