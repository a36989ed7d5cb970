"""The part of tf.data that Keras's `fit`, `evaluate` and `predict` send, as Python iterators.

Elements are made on demand, in the thread that asks for them, so prefetching and parallelism change nothing.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from eagerly_core.graph.schedule import Plan
from eagerly_core.ops.registry import Kernel
from eagerly_core.runtime import Runtime
from eagerly_tensorflow.serving.values import Opaque, Variant
from eagerly_tensorflow.serving.variants import Element, Optional, checked, variant_op

T = TypeVar("T")
_INFINITE, _UNKNOWN = -1, -2


class Dataset(Variant):
    def __init__(self, elements: Callable[[], Iterable[Element]], length: int) -> None:
        self.elements, self.length = elements, length


class DatasetIterator(Opaque):
    def __init__(self) -> None:
        self.elements: Iterator[Element] | None = None
        self._lock = threading.Lock()

    def next(self) -> Element | None:
        with self._lock:
            if self.elements is None:
                raise FailedPreconditionError("the iterator has no dataset, or its dataset has failed")
            # A generator that has raised would next look as if it had ended.
            elements, self.elements = self.elements, None
            element = next(elements, None)
            self.elements = elements
            return element


def _source(name: str, inputs: str, attrs: str = "") -> Callable[[Kernel], Kernel]:
    return variant_op(name, f"{inputs} -> handle: resource", attrs)


def _stage(name: str, inputs: str = "", attrs: str = "") -> Callable[[Kernel], Kernel]:
    return _source(name, f"input_dataset: resource, {inputs}", attrs)


def _watched(items: Iterable[T], runtime: Runtime) -> Iterator[T]:
    """Checks for cancellation and for memory before each item, since a source may be endless."""
    for item in items:
        runtime.check_cancelled()
        runtime.host.reserve(0)
        yield item


@_source("RangeDataset", "start: int64, stop: int64, step: int64", "output_types: list(type)")
def _range(start: Array, stop: Array, step: Array, *, output_types: Sequence[DType], runtime: Runtime) -> Dataset:
    numbers = range(int(start), int(stop), int(step))
    return Dataset(lambda: ([np.array(each, output_types[0])] for each in _watched(numbers, runtime)), len(numbers))


@_source("TensorDataset", "components: Toutput_types")
def _tensors(components: Element) -> Dataset:
    return Dataset(lambda: [components], 1)


@_source("TensorSliceDataset", "components: Toutput_types")
def _slices(components: Element, *, runtime: Runtime) -> Dataset:
    lengths = {each.shape[:1] for each in components}
    if len(lengths) != 1 or () in lengths:
        raise InvalidArgumentError("the tensors to slice must all have a first axis, of one size")
    rows = range(len(components[0]))
    return Dataset(lambda: ([each[row, ...] for each in components] for row in _watched(rows, runtime)), len(rows))


@_stage("OptionsDataset")
@_stage("PrefetchDataset", "buffer_size: int64")
def _unchanged(dataset: Any, *_: Array) -> Dataset:
    return checked(Dataset, dataset)


@_stage("RepeatDataset", "count: int64")
def _repeat(dataset: Any, count: Array, *, runtime: Runtime) -> Dataset:
    source, times = checked(Dataset, dataset), int(count)

    def elements() -> Iterator[Element]:
        for _ in _watched(itertools.count() if times < 0 else range(times), runtime):
            element = None
            for element in source.elements():
                yield element
            if element is None:
                return

    if not times or not source.length:
        return Dataset(tuple, 0)
    return Dataset(elements, _INFINITE if times < 0 else source.length * (times if source.length > 0 else 1))


@_stage("TakeDataset", "count: int64")
def _take(dataset: Any, count: Array) -> Dataset:
    source, most = checked(Dataset, dataset), int(count)
    length = most if source.length == _INFINITE else min(source.length, most)
    return source if most < 0 else Dataset(lambda: itertools.islice(source.elements(), most), length)


@_stage("SkipDataset", "count: int64")
def _skip(dataset: Any, count: Array) -> Dataset:
    source, skipped = checked(Dataset, dataset), int(count)
    if skipped < 0:
        return Dataset(tuple, 0)
    length = source.length if source.length < 0 else max(source.length - skipped, 0)
    return Dataset(lambda: itertools.islice(source.elements(), skipped, None), length)


@_stage("ConcatenateDataset", "another_dataset: resource")
def _concatenate(dataset: Any, another: Any) -> Dataset:
    sources = [checked(Dataset, dataset), checked(Dataset, another)]
    lengths = [each.length for each in sources]
    length = _INFINITE if _INFINITE in lengths else _UNKNOWN if _UNKNOWN in lengths else sum(lengths)
    return Dataset(lambda: (element for each in sources for element in each.elements()), length)


@_source("ZipDataset", "input_datasets: N * resource")
def _zip(inputs: Sequence[Any]) -> Dataset:
    sources = [checked(Dataset, each) for each in inputs]

    def elements() -> Iterator[Element]:
        for parts in zip(*(each.elements() for each in sources), strict=False):
            yield [value for part in parts for value in part]

    return Dataset(elements, min((each.length for each in sources if each.length != _INFINITE), default=_INFINITE))


@_stage("MapDataset", "other_arguments: Targuments", "f: func")
@_stage("ParallelMapDatasetV2", "other_arguments: Targuments, num_parallel_calls: int64", "f: func")
def _map(dataset: Any, captured: Element, *_: Array, f: Plan) -> Dataset:
    source = checked(Dataset, dataset)
    return Dataset(lambda: (f(*element, *captured) for element in source.elements()), source.length)


@_stage("FlatMapDataset", "other_arguments: Targuments", "f: func")
def _flat_map(dataset: Any, captured: Element, *, f: Plan) -> Dataset:
    inner = _map(dataset, captured, f=f)
    return Dataset(lambda: (element for (each,) in inner.elements() for element in each.elements()), _UNKNOWN)


@_stage("BatchDatasetV2", "batch_size: int64, drop_remainder: bool")
def _batch(dataset: Any, batch_size: Array, drop_remainder: Array) -> Dataset:
    source, size = checked(Dataset, dataset), _positive("batch_size", batch_size)
    least = size if drop_remainder else 1

    def elements() -> Iterator[Element]:
        rest = iter(source.elements())
        while len(batch := list(itertools.islice(rest, size))) >= least:
            yield [np.stack(column) for column in zip(*batch, strict=True)]

    return Dataset(elements, source.length if source.length < 0 else (source.length + size - least) // size)


@_stage(
    "ShuffleDatasetV3",
    "buffer_size: int64, seed: int64, seed2: int64, seed_generator: resource",
    "reshuffle_each_iteration: bool = True",
)
def _shuffle(
    dataset: Any, buffer_size: Array, seed: Array, seed2: Array, _: Opaque, *, reshuffle_each_iteration: bool
) -> Dataset:
    source = checked(Dataset, dataset)
    size = None if buffer_size == _UNKNOWN else _positive("buffer_size", buffer_size)
    seeds = np.random.SeedSequence([int(seed) % 2**64, int(seed2) % 2**64] if seed or seed2 else None)

    def elements() -> Iterator[Element]:
        random = np.random.default_rng(seeds.spawn(1)[0] if reshuffle_each_iteration else seeds)
        rest = iter(source.elements())
        buffer = list(itertools.islice(rest, size))
        while buffer:
            chosen = random.integers(len(buffer))
            buffer[chosen], buffer[-1] = buffer[-1], buffer[chosen]
            yield buffer.pop()
            buffer.extend(itertools.islice(rest, 1))

    return Dataset(elements, source.length)


def _positive(name: str, value: Array) -> int:
    if value < 1:
        raise InvalidArgumentError(f"{name} must be at least 1, not {value}")
    return int(value)


@variant_op("DatasetCardinality", "input_dataset: resource -> cardinality: int64")
def _cardinality(dataset: Any) -> np.int64:
    return np.int64(checked(Dataset, dataset).length)


_source("DummySeedGenerator", "")(Opaque)
_source("AnonymousIteratorV3", "")(DatasetIterator)


@variant_op("MakeIterator", "dataset: resource, iterator: resource ->")
def _make_iterator(dataset: Any, iterator: Any) -> tuple[()]:
    checked(DatasetIterator, iterator).elements = iter(checked(Dataset, dataset).elements())
    return ()


@variant_op("IteratorGetNext", "iterator: resource -> components: output_types")
def _get_next(iterator: Any) -> Element:
    element = checked(DatasetIterator, iterator).next()
    if element is None:
        raise OutOfRangeError("End of sequence")
    return element


@variant_op("IteratorGetNextAsOptional", "iterator: resource -> optional: resource")
def _get_next_as_optional(iterator: Any) -> Optional:
    return Optional(checked(DatasetIterator, iterator).next() or ())
