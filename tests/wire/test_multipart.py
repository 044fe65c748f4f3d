"""Multipart uploads, as real clients encode them."""

import hashlib

import httpx2
import pytest
import urllib3
from hypothesis import given
from hypothesis import strategies as st

from agentic_test.wire.bodies import DigestBody, MultipartBody, parse_request_body

awkward = st.sampled_from(
    [b"\r", b"\n", b"\r\n", b"--", b"From x", b"a: b", b"\xff", b"\x0c", b"=3D"]
)
contents = st.lists(awkward | st.binary(max_size=4), max_size=6).map(b"".join)
types = st.sampled_from(
    ["audio/wav", "message/rfc822", "multipart/mixed", "message/delivery-status"]
)


def stored(content):
    try:
        return content.decode()
    except UnicodeDecodeError:
        return {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def by_httpx(content, kind):
    files = {"file": ("a b.wav", content, kind)}
    request = httpx2.Request("POST", "http://127.0.0.1", data={"n": ["1", "é"]}, files=files)
    return request.read(), request.headers["content-type"]


def by_urllib3(content, kind):
    fields = [("n", "1"), ("n", "é"), ("file", ("a b.wav", content, kind))]
    return urllib3.encode_multipart_formdata(fields)


@given(st.sampled_from([by_httpx, by_urllib3]), contents, types)
def test_every_byte_of_a_file_counts_whatever_its_type(encode, content, kind):
    file = {"filename": "a b.wav", "type": kind, "content": stored(content)}
    assert parse_request_body(*encode(content, kind)) == MultipartBody(
        {"n": ["1", "é"], "file": file}
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-20],
        lambda data: data.replace(b"--", b"-"),
        lambda data: data.replace(b"\r\n\r\n", b"\r\n"),
    ],
)
def test_a_malformed_upload_is_compared_as_a_whole(damage):
    data, content_type = by_httpx(b"sound", "audio/wav")
    assert isinstance(parse_request_body(damage(data), content_type), DigestBody)
