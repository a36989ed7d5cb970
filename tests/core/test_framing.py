"""The frame parser, on whole, truncated and altered streams."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagerly_core.errors import EagerlyError, ResourceExhaustedError
from eagerly_core.transport.framing import LENGTH, FrameReader
from eagerly_core.transport.values import decode
from eagerly_protos.v1.worker_pb2 import Attachment, Frame, Value

ROOM = 1000
frames = st.lists(st.lists(st.binary(max_size=40), max_size=3), min_size=1, max_size=4)


def stream_of(attachments_by_frame):
    data = b""
    for seq, attachments in enumerate(attachments_by_frame, 1):
        body = Frame(
            seq=seq,
            values=[Value(dtype=4, shape=[len(each)], attached=True) for each in attachments],
            attachments=[Attachment(size=len(each)) for each in attachments],
        ).SerializeToString()
        data += LENGTH.pack(len(body)) + body + b"".join(attachments)
    return data


def read(data, piece):
    delivered = []

    def reserve(nbytes):
        if nbytes > ROOM:
            raise ResourceExhaustedError("no room")

    def deliver(frame, attachments):
        tensors = [tensor for _, tensor, _ in decode(frame, attachments)]
        delivered.append([each.tobytes() if hasattr(each, "tobytes") else each for each in tensors])

    reader = FrameReader(deliver, reserve)
    for start in range(0, len(data), piece):
        reader.feed(data[start : start + piece])
    return delivered


@settings(max_examples=200)
@given(frames, st.integers(1, 200))
def test_frames_arrive_whole_however_the_stream_is_split(sent, piece):
    assert read(stream_of(sent), piece) == sent


@settings(max_examples=200)
@given(frames, st.integers(1, 200), st.data())
def test_a_truncated_stream_gives_only_its_whole_frames(sent, piece, data):
    stream = stream_of(sent)
    length = data.draw(st.integers(0, len(stream) - 1))
    whole = max(count for count in range(len(sent)) if len(stream_of(sent[:count])) <= length)
    assert read(stream[:length], piece) == sent[:whole]


@settings(max_examples=600)
@given(frames, st.integers(1, 200), st.data())
def test_an_altered_stream_raises_only_our_errors_and_spares_earlier_frames(sent, piece, data):
    stream = bytearray(stream_of(sent))
    position = data.draw(st.integers(0, len(stream) - 1))
    stream[position : position + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=9))
    whole = max(count for count in range(len(sent)) if len(stream_of(sent[:count])) <= position)
    with contextlib.suppress(EagerlyError):
        assert read(bytes(stream), piece)[:whole] == sent[:whole]


def test_a_false_length_is_refused_before_anything_is_allocated():
    with pytest.raises(ResourceExhaustedError, match="limit"):
        read(LENGTH.pack(2**32 - 1), 4)


def test_an_attachment_with_no_room_is_skipped_and_the_stream_goes_on():
    (refused, kept), (later,) = read(stream_of([[b"x" * (ROOM + 1), b"kept"], [b"later"]]), 64)
    assert ("no room" in refused.message, kept, later) == (True, b"kept", b"later")
