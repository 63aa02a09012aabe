"""Validation of stored JSON: run.json, result.json, log records and an export's metadata."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from metajax.types import InputError, JsonObject

FORMAT = 2
# The values of `experiment` that name no data set.
LIBRARY_EXPERIMENT, RL_EXPERIMENT = "library", "rl"
SCORE_KEYS = ("accuracy", "mse", "returns", "scores")


class Rule(NamedTuple):
    """A predicate on a JSON value, and its wording in error messages."""

    expected: str
    accepts: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    """Returns whether `value` is a number, or the null that stands for a non-finite one."""
    return value is None or (type(value) in (int, float) and abs(value) <= sys.float_info.max)


def _is_list_of(value: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(accepts, value))


def _is_score(value: Any, accepts: Callable[[Any], bool] = _is_number) -> bool:
    return accepts(value) or (bool(value) and _is_list_of(value, accepts))


def _is_split(value: Any) -> bool:
    parts = ("train", "val", "test")
    return (
        isinstance(value, dict)
        and value.keys() == {*parts}
        and all(_is_list_of(value[part], STRING.accepts) for part in parts)
    )


STRING = Rule("a string", lambda value: isinstance(value, str))
_OBJECT = Rule("an object", lambda value: isinstance(value, dict))
SCALAR = Rule("a scalar", lambda value: not isinstance(value, dict | list))
_BOOLEAN = Rule("a boolean", lambda value: isinstance(value, bool))
COUNT = Rule("an integer >= 0", lambda value: type(value) is int and 0 <= value < 2**63)
_NUMBER = Rule("a number", _is_number)
_NUMBERS = Rule("a list of numbers", lambda value: _is_list_of(value, _is_number))
_SCORE = Rule("a number or a list of numbers", _is_score)
_INTERVAL = Rule(
    "a number >= 0 or a list of them",
    lambda value: _is_score(value, lambda item: _is_number(item) and (item or 0) >= 0),
)
_DATA_RULES = {
    "probe": Rule(
        "pairs of numbers",
        lambda value: _is_list_of(value, lambda pair: _NUMBERS.accepts(pair) and len(pair) == 2),
    ),
    "input_shape": Rule(
        "a list of sizes",
        lambda value: _is_list_of(value, COUNT.accepts) and min(value, default=0) > 0,
    ),
    "classes": Rule("an integer or null", lambda value: value is None or COUNT.accepts(value)),
    "train_digests": STRING,
    "split": Rule("lists of class names under train, val and test", _is_split),
}


@contextlib.contextmanager
def report_damage(location: str | Path) -> Iterator[None]:
    """Converts an error in parsing or validating a file to one line that names `location`."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is damaged: {summarize_error(error)}") from error


def get_final_value(score: float | list[float | None] | None) -> float:
    """Returns a stored score after adaptation, with NaN for null."""
    value = score[-1] if isinstance(score, list) else score
    return math.nan if value is None else float(value)


def summarize_error(error: BaseException) -> str:
    """Returns the message of `error` as one line of bounded length."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def check_fields(content: JsonObject, rules: dict[str, Rule], required: bool = True) -> None:
    """Raises `ValueError` if a key of `rules` has an invalid value, or is required and absent."""
    for key, rule in rules.items():
        if key not in content:
            if required:
                raise ValueError(f"the key {key!r} is missing.")
        elif not rule.accepts(content[key]):
            raise ValueError(f"expected {rule.expected} for {key!r}; got {content[key]!r:.60}.")


def _parse_object(text: str | bytes) -> JsonObject:
    content = json.loads(text)
    if not isinstance(content, dict):
        raise ValueError(f"expected a JSON object; got {content!r:.60}.")
    return content


def parse_metadata(path: Path, text: str | bytes) -> JsonObject:
    """Parses a run's `experiment`, `config` and `data`. Errors name `path`."""
    with report_damage(path):
        content = _parse_object(text)
        check_fields(content, {"format": COUNT})
    if not 1 <= content["format"] <= FORMAT:
        raise InputError(
            f"{path} has format {content['format']}; this metajax reads formats 1 to {FORMAT}."
        )
    with report_damage(path):
        check_fields(content, {"experiment": STRING, "config": _OBJECT, "data": _OBJECT})
        config, data = content["config"], content["data"]
        check_fields(config, dict.fromkeys(config, SCALAR) | {"algo": STRING, "seed": _NUMBER})
        digests = [key for key in data if key.startswith(("crc32", "program"))]
        check_fields(data, dict.fromkeys(digests, SCALAR) | _DATA_RULES, required=False)
    return content


def check_data_keys(metadata: JsonObject) -> None:
    """Raises `ValueError` if `data` lacks a key that loading a supervised model requires."""
    keys = ["input_shape", "classes", *(["split"] if metadata["experiment"] == "images" else [])]
    check_fields(metadata["data"], {key: _DATA_RULES[key] for key in keys})


def parse_result(path: Path, text: str | bytes) -> JsonObject:
    """Parses result.json, which is the metadata with scores. Errors name `path`."""
    content = parse_metadata(path, text)
    with report_damage(path):
        if not (score_keys := content.keys() & SCORE_KEYS):
            raise ValueError(f"expected one of the keys {', '.join(SCORE_KEYS)}.")
        check_fields(content, dict.fromkeys(score_keys, _SCORE) | {"ci95": _INTERVAL})
        check_fields(content, {"metric": STRING}, required="scores" in content)
        check_fields(
            content,
            {"episode_scores": _NUMBERS, "episode_groups": _NUMBERS, "test_checksum": SCALAR},
            required=False,
        )
        check_fields(
            content,
            {"summary": STRING, "transductive": _BOOLEAN, "metrics": _OBJECT}
            | dict.fromkeys(("seconds", "warm_start_seconds"), _NUMBER),
            required=False,
        )
        curves = content.get("metrics", {})
        check_fields(curves, dict.fromkeys(curves, _OBJECT))
        for curve in curves.values():
            check_fields(curve, {"scores": _SCORE, "ci95": _INTERVAL})
    return content


def parse_divergence(path: Path, text: str | bytes) -> JsonObject:
    """Parses diverged.json, which has the error's `message`. Errors name `path`."""
    with report_damage(path):
        content = _parse_object(text)
        check_fields(content, {"message": STRING})
    return content


def parse_log_record(location: str, line: bytes) -> JsonObject:
    """Parses one line of metrics.jsonl. Errors name `location`."""
    with report_damage(location):
        record = _parse_object(line)
        check_fields(record, dict.fromkeys(record, _NUMBER) | {"step": COUNT})
    return record
