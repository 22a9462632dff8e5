"""Filling the HTML templates, with every value escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from coral_lightning.reporting.summary import number


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("coral_lightning.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    return environment.get_template(template).render(values)
