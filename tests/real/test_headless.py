from omni_sm_serve.engine.process import free_port
from tests.support.media import sound_of
from tests.support.servers import Client, error_of

SPEECH = "/v1/audio/speech"


def test_a_headless_stage_answers_ping_and_does_the_work_of_its_head(launch):
    """The tiny model has only stage 0. A head that claims stage 1 runs no model, so any sound is the other's."""
    meeting = {"SM_VLLM_OMNI_MASTER_ADDRESS": "127.0.0.1", "SM_VLLM_OMNI_MASTER_PORT": str(free_port())}
    with (
        launch("speech", SM_VLLM_STAGE_ID="0", SM_VLLM_HEADLESS="true", **meeting) as stage,
        launch("speech", SM_VLLM_STAGE_ID="1", **meeting) as head,
        Client(stage.url) as stage_client,
        Client(head.url) as head_client,
    ):
        stage.wait_until_ready()
        head.wait_until_ready(400)
        rate, samples = sound_of(head_client.invoke(SPEECH, {"input": "hello"}).raise_for_status().content)
        assert rate == 24000
        assert samples.any()
        assert stage_client.get("/ping").status_code == 200
        assert "headless" in error_of(stage_client.invoke(SPEECH, {"input": "hello"}), 502)
    assert (stage.process.returncode, head.process.returncode) == (0, 0)
