"""The rows of a Parquet file. pyarrow is an optional dependency."""

import shutil
from collections.abc import Iterator
from tempfile import TemporaryFile

from model.data.inputs import Input, Row
from model.errors import UserError, first_sentence

_BATCH_ROWS = 256


def read(source: Input) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"{source.name} is a Parquet file, and reading those needs `pip install pyarrow`.") from error

    with source.path.open("rb") if source.path else TemporaryFile() as file:
        if source.path is None:  # its index is at its end, so a stream has to be stored first
            shutil.copyfileobj(source.stream, file)
        try:
            batches = pyarrow.parquet.ParquetFile(file, buffer_size=2**20).iter_batches(_BATCH_ROWS, use_threads=False)
            for number, fields in enumerate((fields for batch in batches for fields in batch.to_pylist()), 1):
                yield Row(source.name, number, fields)
        except pyarrow.ArrowException as error:
            message = f"{source.name} is truncated or damaged ({first_sentence(error)}): copy it again."
            raise UserError(message) from error
