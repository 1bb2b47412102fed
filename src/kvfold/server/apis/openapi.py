"""Describes the routes in OpenAPI. The server parses bodies itself, within its limits, so FastAPI does not see them."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from kvfold.server.apis.base import Json


def describe(routes: FastAPI, bodies: Mapping[str, Any]) -> Json:
    """`bodies` has the model of each path that takes a POST."""
    description = get_openapi(title="kvfold", version=metadata.version("kvfold"), routes=routes.routes)
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies.values()], ref_template="#/components/schemas/{model}"
    )
    for path, body in bodies.items():
        content = {"application/json": {"schema": references[body, "validation"]}}
        description["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    components = description.setdefault("components", {})
    components.setdefault("schemas", {}).update(definitions["$defs"])
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return description | {"security": [{"key": []}, {}]}
