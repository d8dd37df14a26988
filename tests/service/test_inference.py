"""The Open Inference Protocol, through Triton's own client."""

import json

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from bidsight_service.inference import _column
from tests.service.harness import assert_same_scores


@pytest.fixture
def client(service):
    with triton.InferenceServerClient(f"127.0.0.1:{service.port}") as opened:
        yield opened


def tensor(name, values, binary=True):
    array = np.array(values)
    array = array.astype(object) if array.dtype.kind == "U" else array
    made = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    made.set_data_from_numpy(array, binary_data=binary)
    return made


def test_the_client_finds_the_server_and_the_model(client, scorer):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("bidsight")
    assert client.is_model_ready("bidsight", scorer.version)
    assert not client.is_model_ready("bidsight", "1")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("bidsight")
    assert {tensor["name"] for tensor in metadata["inputs"]} > {*scorer.encoder.names, "value"}
    with pytest.raises(InferenceServerException, match="this service has 'bidsight'"):
        client.get_model_metadata("other")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_tensors_score_as_json_rows_do(client, service, sample_requests, binary, compression):
    terms = {"bid": 1.5, "value": 0.1, "auction": "first"}
    rows = [request["features"] for request in sample_requests]
    requests = [{"id": f"é{i}", "features": row, **terms} for i, row in enumerate(rows)]
    inputs = [tensor(name, [row[name] for row in rows], binary) for name in rows[0]]
    inputs += [tensor(name, [[r[name]] for r in requests], binary) for name in ("id", *terms)]

    result = client.infer(
        "bidsight", inputs, request_id="call", request_compression_algorithm=compression
    )

    expected = service.score(requests)
    columns = {name: result.as_numpy(name).tolist() for name in expected[0]}
    columns["id"] = [text.decode() for text in columns["id"]]
    found = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    assert_same_scores(found, expected)
    assert result.get_response()["id"] == "call"


@pytest.mark.parametrize("binary", [True, False])
def test_only_the_outputs_asked_for_come_back_with_nan_for_null(client, binary):
    outputs = [triton.InferRequestedOutput(name, binary) for name in ("win_probability", "id")]
    result = client.infer("bidsight", [tensor("bid", [2.0, np.nan])], outputs=outputs)
    assert [output["name"] for output in result.get_response()["outputs"]] == [
        "win_probability",
        "id",
    ]
    assert np.isnan(result.as_numpy("win_probability")).tolist() == [False, True]


def test_a_matrix_is_a_padded_list_for_each_row():
    assert _column(["a", "b", "c", "", "", ""], [3, 2], 3) == [["a", "b"], ["c"], []]


@pytest.mark.parametrize("shape", [(10_001, 1), (2, 2**19 + 1)])
def test_tensors_past_the_limits_are_refused(client, shape):
    with pytest.raises(InferenceServerException, match="inputs: over the limit"):
        client.infer("bidsight", [tensor("tags", np.zeros(shape, np.int8))])


def test_a_bad_value_raises_in_the_client(client):
    with pytest.raises(InferenceServerException, match=r"requests\[1\].bid: expected"):
        client.infer("bidsight", [tensor("bid", [1.0, -1.0])])


@pytest.mark.parametrize(
    ("changes", "tail", "message"),
    [
        ({"shape": [3]}, b"", "inputs.bid: has 3 rows, and the first input has 2"),
        ({"data": [[1], [2, 3]]}, b"", "inputs.bid: 3 values don't fill the shape [2]"),
        ({"data": [1]}, b"", "inputs.bid: 1 values don't fill the shape [2]"),
        ({"datatype": "FP8"}, b"", "inputs[1].datatype: expected one of BOOL, "),
        ({"parameters": {"binary_data_size": 16}}, b"\0" * 15, "inputs.bid: "),
        ({"parameters": {"binary_data_size": 16}}, b"\0" * 17, "inputs: the binary_data_size"),
        ({"datatype": "BYTES", "parameters": {"binary_data_size": 4}}, b"\xff" * 4, "inputs.b"),
    ],
)
def test_a_malformed_tensor_is_named(service, changes, tail, message):
    good = {"name": "bid", "shape": [2], "datatype": "FP64", "data": [1, 2]}
    text = json.dumps({"inputs": [good | {"name": "floor"}, good | changes]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(text))}
    reply = service.client.post("/v2/models/bidsight/infer", content=text + tail, headers=headers)
    assert reply.status_code == 400
    assert reply.json()["error"].startswith(message)
