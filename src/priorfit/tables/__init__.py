"""Readers and writers of tables that preserve the content of every cell.

`formats/` has one module per file format, and the registry of formats.
"""

from priorfit.tables.formats import get_output_format
from priorfit.tables.formats.compression import is_gzip
from priorfit.tables.messages import format_count, format_list, quote_value
from priorfit.tables.notation import is_missing_text
from priorfit.tables.number_format import is_numeric_text
from priorfit.tables.number_parser import NumberParser
from priorfit.tables.options import ReadOptions, WriteOptions
from priorfit.tables.reading import TableSource, parse_table, read_batches, read_table
from priorfit.tables.table import Column, Format, IncrementalLabelEncoder, Layout, Table
from priorfit.tables.writing import encode_batches, select_output_format, validate_writable

__all__ = [
    "Column",
    "Format",
    "IncrementalLabelEncoder",
    "Layout",
    "NumberParser",
    "ReadOptions",
    "Table",
    "TableSource",
    "WriteOptions",
    "encode_batches",
    "format_count",
    "format_list",
    "get_output_format",
    "is_gzip",
    "is_missing_text",
    "is_numeric_text",
    "parse_table",
    "quote_value",
    "read_batches",
    "read_table",
    "select_output_format",
    "validate_writable",
]
