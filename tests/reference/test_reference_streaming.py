import pytest

CONV = """
    inputs: {x: {shape: [1, 3, time]}}
    outputs: y
    schedules: {ragged: {chunks: [4, 1, 3]}}
"""
CACHED = CONV + "    state: {cache: {shape: [1, 3, 2]}}\n"


def failing(result):
    assert result.verdict in ("pass", "mismatch"), result.message
    return {tensor.name: tensor.first_bad_step for tensor in result.tensors if not tensor.passed}


@pytest.mark.parametrize(
    ("model", "whole", "expected"),
    [
        ("Conv", "true", {}),
        ("Conv", "{method: offline}", {}),
        ("Conv", "{method: centred, delay: 1}", {}),
        ("Conv", "{method: centred}", {"y (whole)": 0}),
        ("ForgetfulConv", "true", {"y (whole)": 1}),
    ],
)
def test_whole(check_text, model, whole, expected):
    result = check_text(f"{CACHED}    model: models.py:{model}\n    whole: {whole}")
    assert failing(result) == expected
    assert "y (whole)" in [tensor.name for tensor in result.tensors]


def test_whole_with_context_and_a_short_tail(check_text):
    schedule = "{chunk: 4, frames: 10, tail: short, left: 1, right: 1, edge: repeat}"
    text = CONV.replace("{chunks: [4, 1, 3]}", schedule) + "    model: models.py:WindowConv\n    whole: true"
    assert failing(check_text(text)) == {}
    assert failing(check_text(text.replace("left: 1", "left: 2"))) == {"y (whole)": 0}


def test_whole_that_could_check_nothing_is_an_error(check_text):
    result = check_text(
        "{model: {factory: torch.nn:AdaptiveAvgPool1d, args: [1]}, inputs: {x: {shape: [1, time]}}, whole: true}"
    )
    assert "cannot be joined" in result.message


def test_the_host_is_replayed_and_state_that_it_leaves_alone_stays_the_backends(check_text):
    result = check_text(
        """
        model: models.py:Total
        inputs: {x: {shape: [1, 4]}}
        state: {first: {shape: [1, 4]}, second: {shape: [1, 4]}}
        outputs: y
        host: models.py:clear_first
        backends: {ncnn: {model: models.py:DriftingTotal}}
        """,
        "ncnn",
    )
    errors = {tensor.name: round(tensor.max_abs_error, 3) for tensor in result.tensors}
    assert errors == {"y": 2, "first": 1, "second": 3}


def test_hidden_state_against_a_variant_with_its_own_context_or_state(check_text):
    text = f"""{CONV}
    model: {{factory: models.py:HiddenConv, reset: clear}}
    backends:
      windowed: {{use: ncnn, model: models.py:WindowConv, left: 2}}
      late: {{use: ncnn, model: models.py:WindowConv, right: 2}}
      cached: {{use: ncnn, model: models.py:Conv, state: {{cache: {{shape: [1, 3, 2]}}}}}}
      as it is: {{use: ncnn}}
    """
    found = {name: failing(check_text(text, name)) for name in ("windowed", "late", "cached", "as it is")}
    assert found == {"windowed": {}, "late": {"y": 0}, "cached": {}, "as it is": {"y": 1}}


def test_a_variant_behind_an_adapter_takes_the_references_weights(check_text):
    variant = "{factory: models.py:TimeMajorConv, weights: reference}"
    backends = f"backends: {{ncnn: {{model: {variant}, adapter: models.py:TransposeCache}}}}"
    text = f"{CACHED}    model: models.py:Conv\n    {backends}"
    assert failing(check_text(text, "ncnn")) == {}
    narrow = check_text(text.replace("weights:", "args: [2], weights:"), "ncnn")
    assert "size mismatch for conv.weight" in narrow.message


def test_comparison_stops_at_the_valid_length(check_text):
    text = """
        model: {factory: models.py:Padded, args: [.nan]}
        inputs: {x: {shape: [1, time]}, n: {shape: [1], dtype: int64, from: length}}
        outputs: [y, length]
        schedules: {s: {chunk: 4, frames: 10, tail: pad}}
        backends: {onnxruntime: {exporter: torchscript, model: {factory: models.py:Padded, args: [9.0]}}}
        valid: {y: {length: length}}
    """
    assert failing(check_text(text, "onnxruntime")) == {}
    assert failing(check_text(text.replace("valid: {y: {length: length}}", "allow_nan: true"), "onnxruntime")) == {
        "y": 2
    }


def test_a_prompt_that_the_host_continues(check_text, tmp_path):
    (tmp_path / "host.py").write_text("def echo(step, inputs, outputs, state):\n    return {'x': outputs['y'][-1:]}")
    text = """
        model: models.py:Gain
        inputs: {x: {shape: [time], values: [1, 2, 3]}}
        outputs: y
        schedules: {s: {first: 3, chunk: 1, steps: 4}}
        host: host.py:echo
        whole: true
    """
    assert failing(check_text(text)) == {}
    (tmp_path / "host.py").write_text("def echo(step, inputs, outputs, state):\n    return None")
    assert "inputs.x: its values end before the schedule does" in check_text(text).message


def test_a_variant_is_not_given_the_inputs_that_it_ignores(check_text):
    text = """
        model: models.py:Padded
        inputs: {x: {shape: [1, 4]}, n: {shape: [1], constant: 4}}
        backends: {ncnn: {model: models.py:Gain, ignore: [n, output.1]}}
    """
    assert failing(check_text(text, "ncnn")) == {}
