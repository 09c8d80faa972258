"""Replies in the form of JSON calling, and whether a request's grammar allows one."""

import json

import jsonschema


def calling(name, /, **arguments):
    return json.dumps({"function": name, "parameters": arguments}, separators=(",", ":"))


def answer(value):
    return '{"reply":' + json.dumps(value) + "}"


def allows(request, text):
    return jsonschema.Draft202012Validator(request["format"]).is_valid(json.loads(text))
