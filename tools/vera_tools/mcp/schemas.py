"""Shortens JSON schemas, which use part of the model's context in every conversation."""

from vera.wire.canonical import Json

_NULL_SCHEMA = {"type": "null"}


def compact_schema(schema: Json, definitions: Json = None) -> Json:
    """Inline each `$ref`, and remove titles, null alternatives and empty defaults.

    `definitions` is the `$defs` of the enclosing schema.
    """
    definitions = schema.get("$defs", definitions)
    if "$ref" in schema:
        definition_name = schema["$ref"].removeprefix("#/$defs/")
        return compact_schema(definitions[definition_name], definitions)

    removed_keywords = {"title", "$defs", "anyOf"}
    if not schema.get("default"):
        removed_keywords.add("default")
    result = {name: value for name, value in schema.items() if name not in removed_keywords}

    alternatives = [
        compact_schema(alternative, definitions)
        for alternative in schema.get("anyOf", ())
        if alternative != _NULL_SCHEMA
    ]
    if len(alternatives) == 1:
        result |= alternatives[0]
    elif alternatives:
        result["anyOf"] = alternatives

    if "items" in schema:
        result["items"] = compact_schema(schema["items"], definitions)
    if "properties" in schema:
        result["properties"] = {
            name: compact_schema(property_schema, definitions)
            for name, property_schema in schema["properties"].items()
        }
    # The server rejects an unknown argument, whether or not the schema says so.
    if isinstance(result.get("additionalProperties"), bool):
        del result["additionalProperties"]
    return result
