"""The files of a command that reads a table, and writes a table, a model and a report."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from priorfit.cli.messages import UsageError, escape_control_characters
from priorfit.cli.streams import (
    STANDARD_STREAM,
    open_output,
    resolve_input,
    validate_distinct_paths,
)
from priorfit.cli.table_io import encode_output, validate_in_place_output
from priorfit.parallel import ProgressBar, prefetch_items
from priorfit.tables import (
    ReadOptions,
    Table,
    TableSource,
    get_output_format,
    is_gzip,
    select_output_format,
    validate_writable,
)


class FileOptions(Protocol):
    """The options that name a command's files."""

    @property
    def file(self) -> str:
        """The input table."""

    @property
    def output(self) -> str:
        """The output table."""

    @property
    def auxiliary_paths(self) -> Mapping[str, str | None]:
        """The other files by option, among them --save and --report."""


@dataclass
class CommandFiles:
    """The open input and outputs. No output file changes until `open_command_files` exits."""

    options: FileOptions
    source: TableSource
    output: BinaryIO
    model_file: BinaryIO | None
    report_file: BinaryIO | None
    progress: ProgressBar
    broken_pipe_error: BrokenPipeError | None = None

    @property
    def destination(self) -> str:
        """The name of the output in messages."""
        return "standard output" if self.options.output == STANDARD_STREAM else self.options.output

    def validate_batch(self, table: Table, offset: int) -> None:
        """Raise if the batch that starts at row `offset` cannot be written to the output."""
        input_path, output_path = self.options.file, self.options.output
        validate_in_place_output(table, input_path, output_path)
        file_format = select_output_format(table, input_path, output_path)
        if self.output.isatty() and (is_gzip(output_path) or not file_format.is_text):
            format_name = "gzip" if file_format.is_text else file_format.value
            raise UsageError(f"{format_name} cannot be shown at a terminal: name a file with -o")
        validate_writable(table, file_format, offset)

    def write_model(self, blocks: Iterable[str]) -> None:
        """Write the text `blocks` to the file of --save, if there is one."""
        if self.model_file is not None:
            for text in blocks:
                self.model_file.write(text.encode())

    def write_batches(self, batches: Iterable[Table], row_count: int) -> None:
        """Write the output table, which has `row_count` rows."""
        is_terminal = self.output.isatty()
        if self.options.output == STANDARD_STREAM or is_terminal:
            # The rows may be displayed on the terminal, directly or through a pager.
            self.progress.close()
        self.progress.start_stage("Writing", total=row_count)
        blocks = encode_output(batches, self.options.file, self.options.output)
        try:
            with closing(blocks), prefetch_items(blocks) as prefetched_blocks:
                for block, block_row_count in prefetched_blocks:
                    self.output.write(_escape_for_terminal(block) if is_terminal else block)
                    self.progress.advance(block_row_count)
        except BrokenPipeError as error:
            # A reader such as `head` closes the pipe early. The model must still be saved.
            self.broken_pipe_error = error


def validate_paths(options: FileOptions) -> None:
    """Raise if two options name one file, or the output's format cannot be written."""
    validate_distinct_paths(options.file, options.output, options.auxiliary_paths)
    get_output_format(options.output)


@contextmanager
def open_command_files(options: FileOptions, read_options: ReadOptions) -> Iterator[CommandFiles]:
    """Open the files of `options`, which must have passed `validate_paths`."""
    written_paths = [options.auxiliary_paths[option] for option in ("--save", "--report")]
    with ExitStack() as stack:
        enter = stack.enter_context
        model_file, report_file = (enter(open_output(p)) if p else None for p in written_paths)
        output = enter(open_output(options.output))
        source = enter(TableSource(resolve_input(options.file), read_options))
        _reject_outputs_in_input_directory(source, options, written_paths)
        # The bar starts after a pipe has been read, since its writer may be using the terminal.
        files = CommandFiles(options, source, output, model_file, report_file, enter(ProgressBar()))
        yield files
    if files.broken_pipe_error is not None:
        raise files.broken_pipe_error


def _reject_outputs_in_input_directory(
    source: TableSource, options: FileOptions, other_paths: list[str | None]
) -> None:
    """Raise if an output would replace an input file, or be read as one in the next run."""
    for path in filter(None, [options.output, *other_paths]):
        if source.is_directory and path != STANDARD_STREAM:
            target = Path(path).resolve()
            is_inside = path == options.output and target.parent.samefile(options.file)
            if is_inside or target in (Path(file).resolve() for file in source.paths):
                raise UsageError(f"{path} is in the input directory: write it elsewhere")


def _escape_for_terminal(block: bytes) -> bytes:
    return escape_control_characters(block.decode(), keep="\t\n").encode()
