"""The OpenAPI description of a server. The models validate the requests, so nothing here is enforced."""

from collections.abc import Mapping
from importlib.metadata import version
from urllib.parse import quote

from genrec_deploy.core.schema import Json

ERROR_DESCRIPTIONS = {
    400: "The body or one of its requests is invalid.",
    401: "The bearer token is missing or wrong.",
    408: "The body did not arrive in time.",
    413: "The body has too many bytes or too many requests.",
    500: "The model failed.",
    503: "The queue is full.",
}


def _describe_list(element: Json) -> Json:
    return {"type": "array", "items": element}


def _describe_object(properties: Json, *required_names: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required_names)}


def _describe_mapping(value: Json) -> Json:
    return {"type": "object", "additionalProperties": value}


_ID = {"type": ["string", "integer"]}
_IDS = _describe_list(_ID)
_COUNT = {"type": "integer", "minimum": 1}
_NUMBER = {"type": "number"}
_STRINGS = _describe_list({"type": "string"})
_COLUMNS = {"oneOf": [_IDS, _describe_object({"item": _IDS}, "item") | _describe_mapping({"type": "array"})]}
_RETRIEVAL_FIELDS = {
    "user": _ID,
    "k": _COUNT,
    "exclude_seen": {"type": "boolean"},
    "exclude": _IDS,
    "allow": _IDS,
    "filter": _describe_mapping({"type": ["string", "number", "boolean", "array"]}),
}
_RANKING_FIELDS = {"id": _ID, "history": _COLUMNS, "profile": {"type": "object"}, "time": _NUMBER}
_TWO_STAGE_FIELDS = {"candidate_count": _COUNT, "label_weights": _describe_mapping(_NUMBER)}


def _describe_response(scores: Json) -> Json:
    fields = {"id": _ID, "items": _STRINGS, "scores": scores, "unknown": _STRINGS, "defaulted": _STRINGS}
    return _describe_object(fields, "items", "scores", "unknown")


_RANKING_RESPONSE = _describe_response(_describe_mapping(_describe_list(_NUMBER)))
# The schemas of a request and of a response, by family.
SCHEMAS = {
    "retrieval": (
        _describe_object({"id": _ID, "history": _IDS} | _RETRIEVAL_FIELDS, "history"),
        _describe_response(_describe_list(_NUMBER)),
    ),
    "ranking": (
        _describe_object(_RANKING_FIELDS | {"candidates": _COLUMNS}, "history", "candidates"),
        _RANKING_RESPONSE,
    ),
    "two-stage": (
        _describe_object(_RANKING_FIELDS | _RETRIEVAL_FIELDS | _TWO_STAGE_FIELDS, "history"),
        _RANKING_RESPONSE,
    ),
}
OTHER_SCHEMAS = ({"type": "object"}, {"type": "object"})


def build_openapi_document(families: Mapping[str, str], has_recommender: bool, has_token: bool) -> Json:
    """Return the document for a server whose models have `families`, by name."""
    paths = {f"/v1/models/{quote(name)}/predict": _describe_prediction(family) for name, family in families.items()}
    if has_recommender:
        paths["/v1/recommend"] = _describe_prediction("two-stage")
    paths["/health"] = {"get": {"security": [], "responses": {"200": {"description": "The process is running."}}}}
    ready_responses = {"200": {"description": "It accepts calls."}, "503": {"description": "A queue is full."}}
    paths["/ready"] = {"get": {"security": [], "responses": ready_responses}}
    paths["/metrics"] = {"get": {"responses": {"200": {"description": "Prometheus metrics."}}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "genrec-deploy", "version": version("genrec-deploy")},
        "paths": paths,
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if has_token else [],
    }


def _describe_prediction(family: str) -> Json:
    def describe_body(field: str, schema: Json) -> Json:
        return {"content": {"application/json": {"schema": _describe_object({field: schema}, field)}}}

    request, response = SCHEMAS.get(family, OTHER_SCHEMAS)
    responses = {"200": {"description": "One for each request."} | describe_body("responses", _describe_list(response))}
    for status, description in ERROR_DESCRIPTIONS.items():
        responses[str(status)] = {"description": description} | describe_body("error", {"type": "string"})
    request_body = {"required": True} | describe_body("requests", _describe_list(request))
    return {
        "post": {"summary": f"Predict with the {family} model", "requestBody": request_body, "responses": responses}
    }
