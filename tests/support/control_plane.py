"""SageMaker's control plane in memory, with its delays and faults. moto has no update, pools or components.

Every call and reply is checked against botocore's model of the API. Other services go on to moto.
"""

import itertools
from datetime import UTC, datetime, timedelta

from botocore.exceptions import ClientError
from botocore.validate import ParamValidator, validate_parameters

ARN = "arn:aws:sagemaker:us-east-1:123456789012:resource/"


def refusal(operation, message, code="ValidationException", status=400):
    return ClientError(
        {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": status}}, operation
    )


class ControlPlane:
    def __init__(self):
        self.things = {"Endpoint": {}, "EndpointConfig": {}, "Model": {}, "InferenceComponent": {}}
        self.calls = []
        self.tags = []
        # By operation: what its next calls raise. None lets one through.
        self.faults = {}
        # How the next creation or update ends: a status and a reason, or None for a success.
        self.ending = None
        self.on_change = lambda: None
        # Gives an image's URI with its digest.
        self.resolve = lambda image: image
        self._ahead = {}
        self._clock = (datetime.now(UTC) + timedelta(seconds=tick) for tick in itertools.count())

    def names(self):
        return {kind: sorted(things) for kind, things in self.things.items() if things}

    def fail(self, operation, message, times=1, **details):
        self.faults.setdefault(operation, []).extend([refusal(operation, message, **details)] * times)

    def answer(self, model, parameters):
        validate_parameters(parameters, model.input_shape)
        self.calls.append(operation := model.name)
        if self.faults.get(operation) and (fault := self.faults[operation].pop(0)):
            raise fault
        if operation == "AddTags":
            self.tags += parameters["Tags"]
            return {}
        if operation == "ListTags":
            return {"Tags": self.things["Endpoint"][parameters["ResourceArn"].removeprefix(ARN)].get("Tags", [])}
        verb = next(verb for verb in ("Create", "Describe", "Delete", "List", "Update") if operation.startswith(verb))
        reply = getattr(self, f"_{verb.lower()}")(operation.removeprefix(verb).removesuffix("s"), parameters)
        if reply and verb == "Describe":
            reply = {name: value for name, value in reply.items() if name in model.output_shape.members}
        assert not (reply and (report := ParamValidator().validate(reply, model.output_shape)).has_errors()), (
            report.generate_report()
        )
        return reply or {}

    def _find(self, kind, name):
        if name not in self.things[kind]:
            raise refusal(kind, f'Could not find {kind} "{name}".')
        return self.things[kind][name]

    def _create(self, kind, parameters):
        name = parameters[f"{kind}Name"]
        assert name not in self.things[kind]
        for variant in parameters.get("ProductionVariants", ()):
            assert ("InstanceType" in variant) != ("InstancePools" in variant)
        assert not {"ModelDataUrl", "ModelDataSource"} <= parameters.get("PrimaryContainer", {}).keys()
        thing = self.things[kind][name] = {**parameters, f"{kind}Arn": ARN + name, "CreationTime": next(self._clock)}
        if kind == "InferenceComponent":
            thing |= {"EndpointArn": ARN, "LastModifiedTime": next(self._clock), f"{kind}Status": "InService"}
        if kind == "Endpoint":
            thing |= self._state("Creating")
            self._ahead[name] = [{}, self._end(parameters["EndpointConfigName"])]

    def _update(self, kind, parameters):
        name, config = parameters["EndpointName"], parameters["EndpointConfigName"]
        assert self._find(kind, name)["EndpointStatus"] == "InService"
        self.deployment_config = parameters.get("DeploymentConfig")
        self._ahead[name] = [{}, self._state("Updating"), self._end(config)]  # the first read still lags

    def _end(self, config):
        (variant,) = self._find("EndpointConfig", config)["ProductionVariants"]
        self.on_change()
        if self.ending:
            return self._state(self.ending[0]) | {"FailureReason": self.ending[1]}
        counts = dict.fromkeys(("CurrentInstanceCount", "DesiredInstanceCount"), variant["InitialInstanceCount"])
        running = [{"VariantName": variant["VariantName"], **counts}]
        if container := self.things["Model"].get(variant.get("ModelName"), {}).get("PrimaryContainer"):
            running[0]["DeployedImages"] = [{"ResolvedImage": self.resolve(container["Image"])}]
        return self._state("InService") | {"EndpointConfigName": config, "ProductionVariants": running}

    def _state(self, status):
        return {"EndpointStatus": status, "LastModifiedTime": next(self._clock)}

    def _describe(self, kind, parameters):
        name = parameters[f"{kind}Name"]
        if kind == "Endpoint" and self._ahead.get(name):
            if (step := self._ahead[name].pop(0)) is None:
                del self.things[kind][name]
            else:
                self.things[kind][name] |= step
        return self._find(kind, name)

    def _delete(self, kind, parameters):
        thing = self._find(kind, name := parameters[f"{kind}Name"])
        for component in self.things["InferenceComponent"].values():
            base = component["Specification"].get("BaseInferenceComponentName")
            if (kind, name) in (("Endpoint", component["EndpointName"]), ("InferenceComponent", base)):
                raise refusal(f"Delete{kind}", "It has inference components.")
        if kind != "Endpoint":
            del self.things[kind][name]
        elif thing["EndpointStatus"] in ("Creating", "Updating"):
            raise refusal("DeleteEndpoint", "Cannot update in-progress endpoint.")
        else:
            self._ahead[name] = [{}, self._state("Deleting"), None]

    def _list(self, kind, parameters):
        keys = (f"{kind}Name", f"{kind}Arn", "CreationTime", "LastModifiedTime", "EndpointStatus")
        found = [thing for name, thing in self.things[kind].items() if parameters.get("NameContains", "") in name]
        if kind == "InferenceComponent":
            keys += ("EndpointName", "EndpointArn", "VariantName")
            found = [thing for thing in found if thing["EndpointName"] == parameters["EndpointNameEquals"]]
        return {f"{kind}s": [{key: thing[key] for key in keys if key in thing} for thing in found]}
