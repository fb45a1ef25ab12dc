"""The JSON document of a model file: its text, size limits, versions and typed entries."""

import copy
import itertools
import json
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from priorfit.errors import InputError
from priorfit.files import open_atomic_output
from priorfit.numerics.arrays import Floats
from priorfit.priors import Prior
from priorfit.validation import validate_number

Value = TypeVar("Value")

_FORMAT_NAME = "priorfit-model"
# Raise this with any change of keys, and extend `migrate_fit_record`.
_FORMAT_VERSION = 4
# JSON tokens in each block of written text, which bounds memory for thousands of groups.
_TOKENS_PER_BLOCK = 1 << 16
# Limits on file size and nesting, so that no file exhausts the memory or the call stack.
_MAX_FILE_BYTES = 1 << 30
_MAX_NESTING_DEPTH = 32
# Bytes per read. A pipe has no size, so the limit is also checked after each read.
_READ_BYTES = 1 << 20
# Data within their own limits give no larger parameter, and its square is still finite.
_MAX_MAGNITUDE = 1e150
# These entries are only reported, and can be as large as such a square.
_UNBOUNDED_KEYS = ("log_likelihood", "gap")
# The estimation error depends on the fitted rows' standard errors, which no model file holds.
_PLUG_IN_NOTE = "saved without its estimation error, so intervals and sign rates omit it: fit again"


class Record:
    """A JSON object of a model file, with typed access to its entries.

    Every error names the entry by its path, such as ``fit.dependence.location.features[0].limits``.
    `version` is the format version of the file.
    """

    def __init__(
        self, entries: dict[str, Any], path: str = "", version: int = _FORMAT_VERSION
    ) -> None:
        self.entries, self._path, self.version = entries, path, version

    def has_value(self, key: str, *, is_required: bool = True) -> bool:
        """Return whether the entry `key` is not null. Unless `is_required`, it may be absent."""
        return (is_required or key in self.entries) and self.get_value(key, object) is not None

    def get_value(self, key: str, expected_type: type[Value]) -> Value:
        """Return the entry `key`, which must be of `expected_type`."""
        if key not in self.entries:
            raise InputError(f"{self._path or 'it'} lacks the entry {key!r}")
        if not isinstance(value := self.entries[key], expected_type):
            raise self._build_error(key, f"a {expected_type.__name__}")
        return value

    def get_number(self, key: str) -> float:
        """Return the entry `key`, which must be a finite number."""
        return validate_number(self._get_path(key), self.get_value(key, object))

    def get_strings(self, key: str) -> tuple[str, ...]:
        """Return the entry `key`, which must be a list of strings."""
        if not all(isinstance(item, str) for item in self.get_value(key, list)):
            raise self._build_error(key, "a list of strings")
        return tuple(self.entries[key])

    def get_array(self, key: str, shape: tuple[int, ...] | None = None) -> Floats:
        """Return the entry `key` as a finite array of `shape`, or by default as any vector."""
        values = self.get_value(key, list)
        shape = (len(values),) if shape is None else shape
        with suppress(TypeError, ValueError, OverflowError):
            array = np.array(values, dtype=float)
            if array.shape == shape and np.isfinite(array).all():
                return array
        raise self._build_error(key, f"finite numbers of shape {shape}")

    def get_interval(self, key: str) -> tuple[float, float]:
        """Return the entry `key`, which must be two numbers in non-decreasing order."""
        low, high = self.get_array(key, (2,)).tolist()
        if low > high:
            raise self._build_error(key, "in increasing order")
        return low, high

    def get_registered_class(self, key: str, registry: Mapping[str, Value]) -> Value:
        """Return the class in `registry` that the entry `key` names."""
        if (name := self.get_value(key, str)) not in registry:
            raise InputError(
                f"{self._get_path(key)} {name!r} is not one of {', '.join(sorted(registry))}"
            )
        return registry[name]

    def get_record(self, key: str) -> "Record":
        """Return the entry `key`, which must be an object."""
        return Record(self.get_value(key, dict), self._get_path(key), self.version)

    def get_records(self, key: str) -> list["Record"]:
        """Return the entry `key`, which must be a list of objects."""
        items, path = self.get_value(key, list), self._get_path(key)
        if not all(isinstance(item, dict) for item in items):
            raise self._build_error(key, "a list of objects")
        return [Record(item, f"{path}[{index}]", self.version) for index, item in enumerate(items)]

    def decode_optional(self, key: str, decode: Callable[["Record"], Value]) -> Value | None:
        """Apply `decode` to the object `key`, unless that entry is null."""
        return decode(self.get_record(key)) if self.has_value(key) else None

    def decode_value(self, key: str) -> Any:
        """Return the entry `key` with every object in it, at any depth, decoded as a prior."""
        return _decode_value(self.get_value(key, object), self._get_path(key))

    def decode_prior(self) -> Prior:
        """Decode this object as a prior: a class name, and the arguments of its constructor."""
        prior_class = self.get_registered_class("prior", Prior.registry)
        arguments = {key: self.decode_value(key) for key in self.entries if key != "prior"}
        prior = self.construct(prior_class, **arguments)
        # A default must not replace a parameter that the file lacks.
        for key in prior.parameters():
            if not self.has_value(key):
                raise InputError(f"{self._path} lacks the entry {key!r}")
        return prior

    def construct(self, constructor: Callable[..., Value], /, **arguments: Any) -> Value:
        """Call `constructor`, and add this object's path and keys to an error that it raises."""
        try:
            return constructor(**arguments)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"in {self._path} ({', '.join(self.entries)}): {error}") from None

    def _get_path(self, key: str) -> str:
        return f"{self._path}.{key}" if self._path else key

    def _build_error(self, key: str, requirement: str) -> InputError:
        value = reprlib.repr(self.entries[key])
        return InputError(f"{self._get_path(key)} must be {requirement}, but it is {value}")


def encode_value(value: Any) -> Any:
    """Convert the priors, tuples and NumPy values in `value`, at any depth, to JSON values."""
    if isinstance(value, Prior):
        return {"prior": value.name, **encode_value(value.parameters())}
    if isinstance(value, dict):
        return {key: encode_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode_value(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def iterate_document_blocks(**entries: Any) -> Iterator[str]:
    """Yield the text of a model file. A `Fit` in `entries` is encoded only when it is reached."""
    encoder = json.JSONEncoder(indent=1, allow_nan=False, default=lambda fit: fit.record())
    tokens = encoder.iterencode({"format": _FORMAT_NAME, "version": _FORMAT_VERSION, **entries})
    while block := "".join(itertools.islice(tokens, _TOKENS_PER_BLOCK)):
        yield block
    yield "\n"


def write_document(path: str | os.PathLike[str], blocks: Iterable[str]) -> None:
    """Write the text `blocks` to `path` atomically."""
    with open_atomic_output(path) as stream:
        for block in blocks:
            stream.write(block.encode())


def read_document(path: str | os.PathLike[str]) -> Record:
    """Parse the model file or pipe at `path`, which may hold any kind of model."""
    entries = _parse_json(_read_bytes(path))
    if not isinstance(entries, dict) or entries.get("format") != _FORMAT_NAME:
        raise InputError(f"it is not a priorfit model file, whose format is {_FORMAT_NAME!r}")
    if (version := Record(entries).get_value("version", int)) not in range(1, _FORMAT_VERSION + 1):
        raise InputError(
            f"its format version is {version!r} and this priorfit reads versions "
            f"1 to {_FORMAT_VERSION}; a newer file needs a newer priorfit"
        )
    return Record(entries, version=version)


def migrate_fit_record(record: Record) -> Record:
    """Return a copy of a fit `record` in the current format version.

    Version 4 added only optional entries to a fit record: the knots and values of spline features.
    """
    version, record = record.version, copy.copy(record)
    record.entries, record.version = dict(record.entries), _FORMAT_VERSION
    if version < 2:
        record.entries["dependence"] = None
    if version < 3:
        record.entries.update(roundoff_se=0.0, error_model=None)
        parent = record.get_record("dependence") if record.has_value("dependence") else record
        if not parent.has_value("doubt"):
            record.entries["notes"] = [*record.get_strings("notes"), _PLUG_IN_NOTE]
    return record


def _decode_value(value: Any, path: str) -> Any:
    if isinstance(value, dict):
        return Record(value, path).decode_prior()
    if isinstance(value, list):
        return [
            _decode_value(item, f"{path}[{index}]") if isinstance(item, dict | list) else item
            for index, item in enumerate(value)
        ]
    return value


def _read_bytes(path: str | os.PathLike[str]) -> bytearray:
    size_error = InputError(f"it is larger than the limit of {_MAX_FILE_BYTES >> 20:,} MiB")
    with Path(path).open("rb") as stream:
        if os.fstat(stream.fileno()).st_size > _MAX_FILE_BYTES:
            raise size_error
        content = bytearray()
        while chunk := stream.read(_READ_BYTES):
            content += chunk
            if len(content) > _MAX_FILE_BYTES:
                raise size_error
    return content


def _parse_json(content: bytearray) -> Any:
    depth_error = InputError(f"it is nested more than {_MAX_NESTING_DEPTH} levels deep")
    try:
        document = json.loads(content)
    except RecursionError:
        raise depth_error from None
    nodes = [document]
    for _ in range(_MAX_NESTING_DEPTH + 1):
        nodes = [child for node in nodes for child in _validate_node(node)]
    if nodes:
        raise depth_error
    return document


def _validate_node(node: Any) -> list[Any]:
    """Raise if `node` is a number out of range, and return the children that need validation."""
    if isinstance(node, float) and not abs(node) <= _MAX_MAGNITUDE:
        raise InputError(
            f"it has the number {node}: all must be finite, and at most {_MAX_MAGNITUDE:g} in size"
        )
    if isinstance(node, dict):
        return [value for key, value in node.items() if key not in _UNBOUNDED_KEYS]
    return node if isinstance(node, list) else []
