"""deploy --emit cloudformation."""

import json
import subprocess
import sys

import pytest

from omni_sm_serve.aws import features
from tests.support.deploying import COMMAND, TOPIC, alarms_of, policies_of, run
from tests.support.sagemaker import skip_without

ASYNC = f"""--async-output s3://b/out --sns-topic {TOPIC} --results-kms-key alias/r --min-instances 0 --max-instances 3
    --model-data s3://b/m --instance-type ml.g6e.xlarge --tag a=b
    --subnet subnet-0a1b2c3d,subnet-0b1b2c3d --security-group sg-0c1b2c3d"""
CANARY = "--min-instances 2 --max-instances 4 --canary 25 --env HF_TOKEN=hidden --env HF_ENDPOINT=http://a:hidden@b"


def emitted(options):
    done = run(*COMMAND, *options.split(), "--emit", "cloudformation")
    assert done.exit_code == 0, done.output
    return done.stdout


def test_templates_pass_cfn_lint(tmp_path):
    skip_without(features.POOLS)  # an older botocore holds cfn-lint back too
    for name, options in {"plain": "", "async": ASYNC, "canary": CANARY}.items():
        (tmp_path / f"{name}.json").write_text(emitted(options))
    lint = [sys.executable, "-c", "from cfnlint.runner import main; main()", *tmp_path.iterdir()]
    done = subprocess.run(lint, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_template_has_what_deploy_makes(plane, clients):
    skip_without(features.POOLS)
    resources = {name: it["Properties"] for name, it in json.loads(emitted(ASYNC))["Resources"].items()}
    assert plane.calls == []
    assert run(*COMMAND, *ASYNC.split()).exit_code == 0
    values = {'{"Ref": "AWS::Region"}': '"us-east-1"', '{"Fn::GetAtt": ["Model", "ModelName"]}': '"tts"'}
    for kind in ("Model", "EndpointConfig"):
        text = json.dumps(resources[kind])
        for reference, value in values.items():
            text = text.replace(reference, value)
        own = (f"{kind}Name", f"{kind}Arn", "CreationTime")
        assert json.loads(text) == {key: it for key, it in plane.things[kind]["tts"].items() if key not in own}
    policies = {it["PolicyName"]: it for it in resources.values() if "PolicyName" in it}
    assert len(policies) == len(policies_of(clients)) == 3
    for made in policies_of(clients).values():
        policies[made["PolicyName"]].pop("ScalingTargetId")
        assert policies[made["PolicyName"]].items() <= made.items()
    assert [it["AlarmName"] for it in resources.values() if "AlarmName" in it] == [alarms_of(clients)[0]["AlarmName"]]


def test_secret_is_a_parameter_and_the_dashboard_draws_the_containers_metrics():
    template = json.loads(text := emitted(CANARY))
    assert ("hidden" in text, template["Parameters"]["HfToken"]["NoEcho"]) == (False, True)
    widgets = json.loads(template["Resources"]["Dashboard"]["Properties"]["DashboardBody"]["Fn::Sub"])["widgets"]
    drawn = {series[1] for widget in widgets for series in widget["properties"].get("metrics", ())}
    assert drawn == {"OpenWork", "Errors", "Latency", "QueueWait", "FirstAudio"}


@pytest.mark.parametrize("options", ["--emit cloudformation --update", "--canary 10", "--remove A", "--emit terraform"])
def test_options_that_do_not_go_together_are_refused(options):
    assert run(*COMMAND, *options.split()).exit_code == 2
