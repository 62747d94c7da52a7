"""The flag translator's output, read by the engine's own argument parser."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_sm_serve.engine.command import engine_command
from omni_sm_serve.settings import Settings

pytestmark = pytest.mark.tier("ci")


@pytest.fixture(scope="module")
def parse():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMNI_SM_CPU", "true")
        from vllm_omni.entrypoints.cli.serve import OmniServeCommand
        from vllm_omni.utils.tracking_parser import TrackingArgumentParser

        parser = TrackingArgumentParser()
        OmniServeCommand().subparser_init(parser.add_subparsers(dest="subparser"))

    def parse(**variables):
        environ = {f"SM_VLLM_{name.upper()}": value for name, value in {"model": "org/model", **variables}.items()}
        command = engine_command(Settings.from_env(environ), port=1, version="0.28.0", scratch="/unused", environ={})
        return parser.parse_args(command.arguments)

    return parse


words = st.from_regex(r"[\w/海][\w./=,: 海-]{0,10}\w", fullmatch=True).filter(
    lambda word: word.lower() not in ("true", "false")
)
objects = st.dictionaries(words, st.integers() | st.lists(words, max_size=2) | st.booleans(), min_size=1, max_size=3)
options = st.fixed_dictionaries(
    {},
    optional={
        "tensor_parallel_size": st.integers(1, 8),
        "flow_shift": st.floats(-10, 10),
        "chat_template": words | words.map("-{}".format),
        "served_model_name": st.lists(words, min_size=1, max_size=3),
        "cudagraph_capture_sizes": st.lists(st.integers(1, 99), min_size=1, max_size=3),
        "allowed_origins": st.lists(words, max_size=3),
        "diffusers_load_kwargs": objects,
        "vae_use_tiling": st.booleans(),
    },
)


@given(options)
def test_values_arrive_as_they_were_meant(parse, wanted):
    parsed = parse(**{name: value if isinstance(value, str) else json.dumps(value) for name, value in wanted.items()})
    assert {name: getattr(parsed, name) for name in wanted} == wanted
    assert (parsed.model_tag, parsed.omni, parsed.port) == ("org/model", True, 1)


def test_negative_flag_switches_a_default_off(parse):
    assert parse(no_async_chunk="true").async_chunk is False
    assert parse(async_chunk="false").async_chunk == parse().async_chunk
