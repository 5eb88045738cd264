"""Reads Hugging Face data sets: from the Hub, from a `save_to_disk` folder, or from memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from everlearn.data.options import ReadOptions
from everlearn.data.readers.arrow import BATCH_ROWS, table_from_batches
from everlearn.data.readers.records import choose_split
from everlearn.data.table import Table
from everlearn.errors import InputError, require


def read_hub(address: str, reading: ReadOptions) -> Table:
    """Download and read the data set at `address`, which is NAME or NAME:CONFIG."""
    datasets = require("datasets", "files", "Reading a Hugging Face data set")
    name, _, config = address.partition(":")
    if not name:
        raise InputError("Name a data set after hf:, as in hf:fancyzhx/ag_news or hf:nyu-mll/glue:sst2.")
    try:
        dataset = datasets.load_dataset(name, config or None)
    except Exception as error:  # the network, the Hub and each file format have exception classes of their own
        raise InputError(f"The data set could not be loaded: {error}") from error
    return read_hf_dataset(dataset, reading)


def read_saved_dataset(folder: Path, reading: ReadOptions) -> Table:
    if not any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        raise InputError("It is a folder, and not one that save_to_disk wrote. Name a file in it.")
    datasets = require("datasets", "files", "Reading a saved data set")
    try:
        dataset = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
        raise InputError(f"The saved data set is damaged. Save it again. ({error})") from error
    return read_hf_dataset(dataset, reading)


def read_hf_dataset(dataset: Any, reading: ReadOptions) -> Table:
    """Read a `datasets.Dataset`, or one split of a `DatasetDict`."""
    details = {"format": "Hugging Face data set"}
    notes: list[str] = []
    if isinstance(dataset, Mapping):
        details["split"] = choose_split([str(name) for name in dataset], reading.split, notes)
        dataset = dataset[details["split"]]
    if not hasattr(dataset, "num_rows"):
        raise InputError("A streamed data set has no known length. Pass list(dataset.take(N)) instead.")
    item_types = {column: getattr(feature, "feature", feature) for column, feature in dataset.features.items()}
    class_names = {column: feature.names for column, feature in item_types.items() if hasattr(feature, "int2str")}
    batches = dataset.with_format("arrow").iter(BATCH_ROWS)
    table = table_from_batches(dataset.column_names, dataset.num_rows, batches, class_names)
    table.details, table.notes = details, notes
    return table
