"""Parquet files, whose columns keep their types and metadata, and Feather input.

PyArrow, which is imported on first use, reads and writes them. The cells of a batch are a Polars
view of its Arrow columns. The writer copies the Arrow columns, because Polars lacks some types.
"""

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import polars as pl

from priorfit.errors import InputError
from priorfit.tables.formats import typed
from priorfit.tables.messages import quote_value, summarise_error
from priorfit.tables.options import ReadOptions, WriteOptions
from priorfit.tables.table import (
    ArrowSource,
    CorruptFileError,
    Format,
    Table,
    concatenate_batches,
    rename_columns_by_index,
)

#: Binary data follows Parquet's signature, whereas a text file may start with the gene PAR1.
SIGNATURE = re.compile(rb"PAR1[^\0]*\0")
_IPC_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
FEATHER_SIGNATURE = re.compile(b"ARROW1\0\0|" + _IPC_STREAM_SIGNATURE)

# Bytes added to the estimated size of each cell, so that null and boolean columns count too.
_CELL_OVERHEAD_BYTES = 8
# Rows that are decoded to estimate the size of a row.
_SIZE_SAMPLE_ROW_COUNT = 1024
# Bytes of the read buffer of each column. Without one, PyArrow reads whole row groups.
_READ_BUFFER_BYTES = 1 << 16
# The largest magnitude, in microseconds, of a timestamp that fits in 64 bits of nanoseconds.
_MAX_NANOSECOND_TIMESTAMP = 2**63 // 1000 - 1
_ARROW_SCHEMA_KEY, _PANDAS_KEY = b"ARROW:schema", b"pandas"
_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
# Polars accepts a fixed time zone offset only as whole hours, for which a named zone exists.
_UNSUPPORTED_OFFSET = re.compile(r"Z|[+-](?!(0\d|1[0-2]):00).*")
_UUID_GROUPS = "(.{8})(.{4})(.{4})(.{4})(.{12})"


def read_batches(
    stream: BinaryIO, extension_format: Format | None, options: ReadOptions, batch_bytes: int
) -> Iterator[Table]:
    """Yield at least one batch, each of which occupies about `batch_bytes` in memory."""
    import pyarrow as pa

    try:
        try:
            file = _open_file(stream)
        except pa.ArrowNotImplementedError:
            yield _read_with_polars(stream, options)
            return
        # Spark stores its keys only in the footer, and PyArrow reads only those of its own schema.
        metadata = {**(file.metadata.metadata or {}), **(file.schema_arrow.metadata or {})}
        metadata.pop(_ARROW_SCHEMA_KEY, None)
        row_offset, row_count = 0, file.metadata.num_rows
        sample = next(file.iter_batches(_SIZE_SAMPLE_ROW_COUNT, use_threads=False), None)
        if sample is None:
            sample = _build_empty_batch(file.schema_arrow)
        sample = _restore_range_index(sample.replace_schema_metadata(metadata), 0, row_count)
        header = tuple(sample.schema.names)
        layout = typed.detect_layout(header, _build_cells(sample), Format.PARQUET, options)
        row_bytes = sample.nbytes / max(len(sample), 1) + _CELL_OVERHEAD_BYTES * len(header)
        batches = file.iter_batches(int(batch_bytes / row_bytes) + 1, use_threads=False)
        for batch in batches if row_count else [sample]:
            batch = batch.replace_schema_metadata(metadata)
            batch = _restore_range_index(batch, row_offset, row_count)
            source = ArrowSource(batch, _build_cells(batch))
            fraction_read = (row_offset + len(batch)) / row_count if row_count else 1.0
            yield Table(
                header,
                source.cells,
                layout,
                row_offset,
                arrow_source=source,
                fraction_read=fraction_read,
            )
            row_offset += len(batch)
        if row_offset != row_count:
            raise CorruptFileError(f"it has {row_offset:,} rows, but its footer says {row_count:,}")
        # The allocator would keep its free pages during the fit, where memory use peaks.
        pa.default_memory_pool().release_unused()
    except MemoryError:
        raise
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise CorruptFileError(summarise_error(error)) from None


def read_feather(
    stream: BinaryIO, extension_format: Format | None, options: ReadOptions, batch_bytes: int
) -> Iterator[Table]:
    """Yield an Arrow IPC file or stream as one batch."""
    import pyarrow as pa
    from pyarrow.dataset import IpcFileFormat

    typed.validate_file_size(stream, Format.FEATHER)
    content = stream.read()
    is_stream = content.startswith(_IPC_STREAM_SIGNATURE)
    try:
        reader = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(content)
        # A stream has no footer, so its row count is unknown until it has been read.
        if not is_stream:
            row_count = IpcFileFormat().make_fragment(pa.py_buffer(content)).count_rows()
            typed.validate_cell_count(row_count * len(reader.schema), Format.FEATHER)
        columns = reader.read_all()
        columns.validate(full=True)
        columns = _restore_range_index(columns, 0, len(columns))
        header, cells = tuple(columns.schema.names), _build_cells(columns)
    except pa.ArrowNotImplementedError:
        # PyArrow rejects the 128-bit integers of Polars.
        cells = pl.read_ipc_stream(content) if is_stream else pl.read_ipc(content)
        header, cells = tuple(cells.columns), rename_columns_by_index(cells)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise CorruptFileError(summarise_error(error)) from None
    typed.validate_cell_count(cells.height * cells.width, Format.FEATHER)
    yield Table(header, cells, typed.detect_layout(header, cells, Format.FEATHER, options))


class SchemaUnifier:
    """Promotes the columns of a directory's Parquet files to common types, as null to string."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths

    @functools.cached_property
    def _schema(self) -> Any:
        """The common schema, or None if there is none. The caller reports the faulty file."""
        import pyarrow as pa

        with suppress(pa.ArrowException, OSError):
            schemas = []
            for path in self._paths:
                with Path(path).open("rb") as stream:
                    file = _open_file(stream)
                    batch = _build_empty_batch(file.schema_arrow)
                    schemas.append(_restore_range_index(batch, 0, file.metadata.num_rows).schema)
            return pa.unify_schemas(schemas, promote_options="permissive")
        return None

    def promote_batch(self, batch: Table) -> Table:
        """Return `batch` with the common types. A batch of another format is unchanged."""
        if batch.arrow_source is None or self._schema is None:
            return batch
        columns = batch.arrow_source.columns
        if columns.schema.names != self._schema.names or columns.schema == self._schema:
            return batch
        try:
            columns = columns.cast(self._schema.with_metadata(columns.schema.metadata or {}))
        except (ValueError, NotImplementedError) as error:
            raise InputError(
                f"a column does not fit its type in the other files: {summarise_error(error)}"
            ) from None
        source = ArrowSource(columns, _build_cells(columns))
        return replace(batch, cells=source.cells, arrow_source=source)


def validate_batch(batch: Table, format: Format, preceding_row_count: int) -> None:
    """Raise InputError if `batch` has duplicate column names."""
    name, count = Counter(batch.names).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"Parquet cannot hold {count} columns called {quote_value(name)}: write CSV or TSV"
        )


def write_batches(
    batches: Iterator[Table], stream: BinaryIO, format: Format, options: WriteOptions
) -> Generator[int, None, None]:
    """Write one file to `stream` with a row group for each batch, and yield their row counts."""
    first_batch = next(batches)
    batches = itertools.chain([first_batch], batches)
    if first_batch.arrow_source is None and not first_batch.format.is_text:
        # The input was read at once, and may have types that only Polars has.
        table = concatenate_batches(list(batches))
        cells = table.cells.clone()
        cells.columns = table.names
        try:
            cells.write_parquet(stream, metadata=dict(table.layout.metadata) or None)
        except pl.exceptions.InvalidOperationError as error:
            raise InputError(f"Parquet cannot hold a column: {summarise_error(error)}") from None
        yield len(table)
        return
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = _build_arrow_table(first_batch).schema
    # Dictionary encoding is slow and saves nothing for floats. Categories are stored only by it.
    dictionary_names = [field.name for field in schema if not pa.types.is_floating(field.type)]
    # A name does not select the categories within a nested column.
    use_dictionary = any(pa.types.is_nested(field.type) for field in schema) or dictionary_names
    with pq.ParquetWriter(
        pa.PythonFile(stream, mode="w"), schema, compression="zstd", use_dictionary=use_dictionary
    ) as writer:
        del first_batch
        for batch in batches:
            table = _build_arrow_table(batch)
            if table.schema != schema:
                raise InputError("the files have incompatible Parquet types: write CSV or TSV")
            if len(batch):
                writer.write_table(table)
            yield len(batch)


def _open_file(stream: BinaryIO, timestamp_unit: str | None = None) -> Any:
    """Open a file. By default, INT96 timestamps get a unit that holds their values."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = pq.ParquetFile(
        stream,
        buffer_size=_READ_BUFFER_BYTES,
        pre_buffer=False,
        coerce_int96_timestamp_unit=timestamp_unit or "us",
        arrow_extensions_enabled=True,
    )
    names = [
        column.path
        for column in map(file.schema.column, range(file.metadata.num_columns))
        if column.physical_type == "INT96" and column.path == column.name
    ]
    if timestamp_unit is not None or not names:
        return file
    nanosecond_file, has_nanoseconds = _open_file(stream, "ns"), False
    for batch in file.iter_batches(columns=names, use_threads=False):
        for column in batch.columns:
            if (pl.Series(column.view(pa.int64())).abs() > _MAX_NANOSECOND_TIMESTAMP).any():
                return file
    for batch in nanosecond_file.iter_batches(columns=names, use_threads=False):
        has_nanoseconds |= any(
            np.any(column.drop_null().view(pa.int64()).to_numpy() % 1000)
            for column in batch.columns
        )
    return nanosecond_file if has_nanoseconds else file


def _read_with_polars(stream: BinaryIO, options: ReadOptions) -> Table:
    """Read a file with the 128-bit integers of Polars, which PyArrow rejects, as one batch."""
    typed.validate_file_size(stream, Format.PARQUET)
    content = stream.read()
    scan = pl.scan_parquet(content)
    row_count = scan.select(pl.len()).collect().item()
    typed.validate_cell_count(row_count * len(scan.collect_schema()), Format.PARQUET)
    table = typed.build_table(scan.collect(), Format.PARQUET, options)
    stream.seek(0)
    metadata = pl.read_parquet_metadata(stream)
    metadata.pop(_ARROW_SCHEMA_KEY.decode(), None)
    return replace(table, layout=replace(table.layout, metadata=metadata))


def _build_empty_batch(schema: Any) -> Any:
    import pyarrow as pa

    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def _restore_range_index(batch: Any, row_offset: int, row_count: int) -> Any:
    """Append a named pandas RangeIndex, which is stored only as metadata, to `batch`.

    `batch` starts at `row_offset` in a file of `row_count` rows.
    """
    import pyarrow as pa

    with suppress(KeyError, TypeError, ValueError):
        pandas_schema = batch.schema.pandas_metadata
        for level, entry in enumerate(pandas_schema["index_columns"]):
            if isinstance(entry, str) or not isinstance(name := entry["name"], str):
                continue
            index = range(entry["start"], entry["stop"], entry["step"])
            # Another program may have filtered the rows and kept the metadata.
            if len(index) != row_count or name in batch.schema.names:
                continue
            values = index.start + index.step * np.arange(row_offset, row_offset + len(batch))
            pandas_schema["index_columns"][level] = name
            pandas_schema["columns"].append(
                {"name": name, "field_name": name, "metadata": None}
                | dict.fromkeys(("pandas_type", "numpy_type"), "int64")
            )
            metadata = batch.schema.metadata | {_PANDAS_KEY: json.dumps(pandas_schema).encode()}
            batch = batch.append_column(name, pa.array(values)).replace_schema_metadata(metadata)
    return batch


def _format_pandas_periods(cells: pl.DataFrame, schema: Any) -> Iterator[pl.Series]:
    """Yield each column of pandas periods as text, such as 2024-03, if pandas is installed."""
    with suppress(ImportError, KeyError, TypeError, ValueError):
        for entry in schema.pandas_metadata["columns"]:
            index = schema.get_field_index(entry["field_name"])
            is_period = str(entry["numpy_type"]).startswith("period[")
            if is_period and index >= 0 and cells.dtypes[index] == pl.Int64:
                import pandas as pd

                ordinals = cells.to_series(index)
                periods = pd.arrays.PeriodArray(
                    ordinals.fill_null(0).to_numpy(), dtype=entry["numpy_type"]
                )
                text = pl.Series(ordinals.name, list(map(str, periods)), pl.String)
                yield text.set(ordinals.is_null(), None)


def _build_cells(batch: Any) -> pl.DataFrame:
    """Convert an Arrow batch or table to Polars, without a copy where both have the same type."""
    import pyarrow as pa

    fields = [
        _convert_field(field).with_name(f"column_{i}") for i, field in enumerate(batch.schema)
    ]
    arrays = [
        array if array.type == field.type else array.cast(field.type)
        for array, field in zip(batch.columns, fields, strict=True)
    ]
    cells = pl.DataFrame(type(batch).from_arrays(arrays, schema=pa.schema(fields)))
    cells = cells.with_columns(_format_pandas_periods(cells, batch.schema))
    return cells.with_columns(
        pl.nth(index).bin.encode("hex").str.replace(_UUID_GROUPS, "$1-$2-$3-$4-$5")
        for index, field in enumerate(batch.schema)
        if isinstance(field.type, pa.UuidType)
    )


def _convert_field(field: Any) -> Any:
    """Return an Arrow field whose type Polars supports and holds the values of `field`."""
    import pyarrow as pa

    arrow_type = getattr(field.type, "storage_type", field.type)
    if pa.types.is_decimal256(arrow_type):
        arrow_type = pa.large_string()
    elif pa.types.is_timestamp(arrow_type) and _UNSUPPORTED_OFFSET.fullmatch(arrow_type.tz or ""):
        arrow_type = pa.timestamp(arrow_type.unit, "UTC")
    elif pa.types.is_struct(arrow_type):
        arrow_type = pa.struct(map(_convert_field, arrow_type))
    elif pa.types.is_map(arrow_type):
        arrow_type = pa.map_(*map(_convert_field, (arrow_type.key_field, arrow_type.item_field)))
    elif pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        arrow_type = pa.large_list(_convert_field(arrow_type.value_field))
    elif pa.types.is_fixed_size_list(arrow_type):
        arrow_type = pa.list_(_convert_field(arrow_type.value_field), arrow_type.list_size)
    # Polars stores the categories of its Enum type under a key with this prefix.
    metadata = {key: value for key, value in (field.metadata or {}).items() if key[:3] == b"_PL"}
    return field.with_type(arrow_type).with_metadata(metadata)


def _build_arrow_table(batch: Table) -> Any:
    """Build the output of `batch`, taking each unchanged column from its Arrow source."""
    import pyarrow as pa

    source, fields, arrays, new_fields = batch.arrow_source, [], [], []
    for index, (name, cells) in enumerate(zip(batch.names, batch.cells, strict=True)):
        if source is not None and source.has_column(index, cells):
            arrays.append(source.columns.column(index))
            fields.append(source.columns.field(index))
        else:
            arrays.append(cells.to_arrow())
            fields.append(pa.field(name, arrays[-1].type))
            new_fields.append(fields[-1])
    metadata = None if source is None else _update_metadata(source.columns.schema, new_fields)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields, metadata))


def _update_metadata(schema: Any, new_fields: list[Any]) -> dict[bytes, bytes]:
    """Return the metadata of `schema`, with the schemas of Spark and pandas brought up to date."""
    metadata = dict(schema.metadata or {})
    spark_types = {"double": "double", "float": "float", "int64": "long"}
    # Metadata that does not have the usual structure is copied unchanged.
    with suppress(KeyError, TypeError, ValueError):
        spark_schema = json.loads(metadata[_SPARK_SCHEMA_KEY])
        entries = {entry["name"]: entry for entry in spark_schema["fields"]} | {
            field.name: {
                "name": field.name,
                "type": spark_types[str(field.type)],
                "nullable": True,
                "metadata": {},
            }
            for field in new_fields
        }
        spark_schema["fields"] = list(entries.values())
        metadata[_SPARK_SCHEMA_KEY] = json.dumps(spark_schema).encode()
    # pandas infers the type of a new column, but would cast a replaced one to its former type.
    replaced_names = {field.name for field in new_fields}.intersection(schema.names)
    with suppress(KeyError, TypeError, ValueError):
        pandas_schema = json.loads(metadata[_PANDAS_KEY])
        for entry in pandas_schema["columns"]:
            if entry["field_name"] in replaced_names:
                entry.update(pandas_type="float64", numpy_type="float64", metadata=None)
                metadata[_PANDAS_KEY] = json.dumps(pandas_schema).encode()
    return metadata
