"""Reads a PyTorch memory snapshot, as a pickle or as JSON."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vrampool._trace.formats import plain_data
from vrampool._trace.formats.plain_data import Malformed
from vrampool._trace.formats.source import Source
from vrampool._trace.model import Format, Labels, Progress, Trace, TraceError, counted
from vrampool._trace.pairing import (
    ALLOCATE,
    FAILURE,
    FREE,
    MAX_DEVICES,
    MAX_REQUEST_BYTES,
    RESERVED,
    BadRow,
    Rows,
    make_trace,
)

_SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
# A block counts as freed when the program lets go of it, not when its streams finish.
_FREES = ("free_requested", "free")
_NO_EFFECT = ("free_completed", "snapshot", "annotate")
_INSIDE_TORCH = re.compile(r"-packages/torch/")
_JSON_SNAPSHOT = re.compile(
    r'\s*(?:\[\s*)?\{(?=\s*").*?"(?:segments|device_traces|total_size|blocks|allocator_settings)"\s*:',
    re.DOTALL,
)

_Value = TypeVar("_Value")


class _Row(NamedTuple):
    number: int
    action: int
    pointer: int
    size: int
    stream: int = 0
    line: str = ""
    microseconds: int = 0


@dataclass
class _Device:
    # As the snapshot was taken.
    reserved: int = 0
    live: dict[int, _Row] = field(default_factory=dict)
    # Its history.
    earlier: list[_Row] = field(default_factory=list)
    rows: list[_Row] = field(default_factory=list)


def is_snapshot(source: Source) -> bool:
    return bool(plain_data.is_pickle(source.start) or _JSON_SNAPSHOT.match(source.first_text))


def read_snapshot(source: Source, progress: Progress) -> Trace:
    return plain_data.read(source, _convert, progress)


def _convert(path: Path, snapshot: object, progress: Progress) -> Trace:
    # torch.cuda.memory_snapshot() returns the segments alone.
    if isinstance(snapshot, list) and all(isinstance(each, dict) and "blocks" in each for each in snapshot):
        snapshot = {"segments": snapshot}
    if not isinstance(snapshot, dict) or not snapshot.keys() & {"segments", "device_traces"}:
        raise Malformed(
            "holds plain data, but not a PyTorch memory snapshot: it has no segments or device_traces"
        )
    try:
        return _Converter(path, progress).convert(snapshot)
    except BadRow as bad:
        raise TraceError(path, f"{Format.SNAPSHOT.name_row(bad.row)} of {bad.pool}", bad.cause) from None


def _items(value: object, what: str, kind: type[_Value]) -> list[_Value]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, kind) for item in value):
        raise Malformed(f"{what} is not a list of {kind.__name__}s")
    return list(value)


def _number(record: dict[str, Any], key: str, most: int = 2**64 - 1, default: int | None = None) -> int:
    value = record.get(key, default)
    if type(value) is not int or not 0 <= value <= most:
        raise Malformed(f"{key!r} is {'missing' if value is None else f'not a number from 0 to {most:,}'}")
    return value


def _describe_frame(frame: dict[str, Any]) -> str:
    """Only the expected types are shown: the text of any other can be endless, or fail."""
    line, name = frame.get("line"), frame.get("name")
    is_a_line = isinstance(line, int) and line.bit_length() <= 64
    return f"{frame['filename']}:{line if is_a_line else '?'} ({name if isinstance(name, str) else '?'})"


def _labels(values: tuple[_Value, ...]) -> Labels[_Value]:
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return Labels(np.array([codes[value] for value in values], np.int32), list(codes))


class _Converter:
    def __init__(self, path: Path, progress: Progress) -> None:
        self._path, self._progress = path, progress
        self._devices: defaultdict[int, _Device] = defaultdict(_Device)
        self._lines: dict[int, str] = {}
        self._unknown = 0

    def convert(self, snapshot: dict[str, Any]) -> Trace:
        for number, segment in enumerate(_items(snapshot.get("segments", []), "segments", dict), 1):
            try:
                self._add_segment(segment)
            except Malformed as error:
                raise TraceError(self._path, f"segment {number}", str(error)) from None
        histories = _items(snapshot.get("device_traces", []), "device_traces", list)
        if len(histories) > MAX_DEVICES:
            raise Malformed(f"has more than {MAX_DEVICES} devices")
        for index in sorted({*self._devices, *range(len(histories))}):
            self._add_history(index, histories[index] if index < len(histories) else [])

        warnings = []
        if earlier := sum(len(device.earlier) for device in self._devices.values()):
            blocks = counted(earlier, "block")
            warnings.append(
                f"the history starts mid-run; {blocks} from before it taken as live from the start"
                if any(histories)
                else f"has no history, only the {blocks} live when it was taken; "
                "call torch.cuda.memory._record_memory_history() first"
            )
        return make_trace(self._path, Format.SNAPSHOT, self._rows(), warnings, self._unknown)

    def _line(self, record: dict[str, Any]) -> str:
        """The innermost Python frame, passing over PyTorch's own if there is another."""
        frames = record.get("frames")
        if not frames:
            return ""
        if id(frames) not in self._lines:
            python = [
                frame
                for frame in _items(frames, "frames", dict)
                if isinstance(name := frame.get("filename"), str) and name.endswith((".py", ">"))
            ]
            outside = (frame for frame in python if not _INSIDE_TORCH.search(frame["filename"]))
            frame = next(outside, python[0] if python else None)
            self._lines[id(frames)] = _describe_frame(frame) if frame else ""
        return self._lines[id(frames)]

    def _add_segment(self, segment: dict[str, Any]) -> None:
        device = self._devices[_number(segment, "device", MAX_DEVICES - 1, 0)]
        device.reserved += _number(segment, "total_size", MAX_REQUEST_BYTES)
        address, stream = _number(segment, "address"), _number(segment, "stream", default=0)
        for block in _items(segment.get("blocks", []), "blocks", dict):
            address, size = _number(block, "address", default=address), _number(block, "size")
            if block.get("state") == "active_allocated":
                # Before PyTorch 2.1, the request is the first of those that have used the block.
                request = next(iter(_items(block.get("history", []), "history", dict)), block)
                size_key = "real_size" if "real_size" in request else "requested_size"
                requested = _number({**block, **request}, size_key, MAX_REQUEST_BYTES, size)
                device.live[address] = _Row(0, ALLOCATE, address, requested, stream, self._line(request))
            address += size

    def _add_history(self, index: int, entries: list[Any]) -> None:
        """The history keeps only its newest entries, so how it began is worked out from how it ends."""
        device = self._devices[index]
        seen: set[int] = set()
        growth = 0
        for number, entry in enumerate(entries, 1):
            if number % 65536 == 0:
                self._progress(f"Reading device {index}", number / len(entries))
            try:
                row = self._read_entry(number, entry)
            except Malformed as error:
                raise TraceError(self._path, f"entry {number} of device {index}", str(error)) from None
            if row is None:
                continue
            if row.action == RESERVED:
                growth += row.size
                row = row._replace(size=growth)
            elif row.action != FAILURE and row.pointer not in seen:
                seen.add(row.pointer)
                if row.action == FREE:
                    device.earlier.append(_Row(0, ALLOCATE, row.pointer, row.size, row.stream))
            device.rows.append(row)
        device.earlier += [row for address, row in device.live.items() if address not in seen]

        totals = [0, *(row.size for row in device.rows if row.action == RESERVED)]
        start = max(device.reserved - growth, -min(totals))
        if start + max(totals) > MAX_REQUEST_BYTES:
            raise Malformed(f"the segments of device {index} pass {MAX_REQUEST_BYTES:,} bytes")
        device.rows = [
            *([_Row(0, RESERVED, 0, start)] if start else []),
            *device.earlier,
            *(row._replace(size=start + row.size) if row.action == RESERVED else row for row in device.rows),
        ]

    def _read_entry(self, number: int, entry: object) -> _Row | None:
        """A segment's row holds the change in reserved bytes."""
        if not isinstance(entry, dict) or not isinstance(action := entry.get("action"), str):
            raise Malformed("it is not a dictionary with an 'action'")
        if action in _NO_EFFECT:
            return None
        time = _number(entry, "time_us", 2**63 - 1, 0)
        if action == "oom":
            try:
                size = _number(entry, "size", MAX_REQUEST_BYTES)
            except Malformed:  # an absurd size may be why it failed
                size = 0
            return _Row(number, FAILURE, 0, size, line=self._line(entry), microseconds=time)
        if action != "alloc" and action not in _FREES and action not in _SEGMENT_SIGNS:
            self._unknown += 1
            return None
        size = _number(entry, "size", MAX_REQUEST_BYTES)
        if action in _SEGMENT_SIGNS:
            return _Row(number, RESERVED, 0, _SEGMENT_SIGNS[action] * size, microseconds=time)
        pointer, stream = _number(entry, "addr"), _number(entry, "stream", default=0)
        if action == "alloc":
            return _Row(number, ALLOCATE, pointer, size, stream, self._line(entry), time)
        return _Row(number, FREE, pointer, size, stream, "", time)

    def _rows(self) -> Rows:
        rows = [row for device in self._devices.values() for row in device.rows]
        columns: list[Any] = list(zip(*rows, strict=True)) or [()] * len(_Row._fields)
        numbers, actions, pointers, sizes, streams, lines, microseconds = columns
        clock = np.array(microseconds, np.int64)
        start = clock[clock > 0].min(initial=clock.max(initial=0))
        counts = [len(device.rows) for device in self._devices.values()]
        return Rows(
            numbers=np.array(numbers, np.int64),
            actions=np.array(actions, np.uint8),
            pointers=np.array(pointers, np.uint64),
            # Some versions give a free the rounded size, so it can't be checked against the request.
            sizes=np.where(np.array(actions) == FREE, 0, np.array(sizes, np.int64)),
            times=(clock - start).clip(0) / 1e6,
            kinds=np.zeros(len(rows), np.int16),
            devices=np.repeat(np.array(list(self._devices), np.int16), counts),
            streams=_labels(streams),
            libraries=Labels(np.zeros(len(rows), np.int32), ["torch"]),
            lines=_labels(lines),
            regions=Labels(np.zeros(len(rows), np.int32), [""]),
        )
