# From the repository's root: docker build -f docker/Dockerfile -t omni-sm-serve .
# docs/container.md lists other base images.
ARG BASE_IMAGE=vllm/vllm-omni:v0.28.0
FROM ${BASE_IMAGE}

LABEL com.amazonaws.sagemaker.capabilities.bidirectional-streaming=true \
      com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true

# Extras of vLLM-Omni, separated by commas, such as indextts2.
ARG ENGINE_EXTRAS=
COPY . /tmp/source
# /opt/ml is one of the signs by which `serve` knows SageMaker, also for a model that has no artifact.
RUN python3 /tmp/source/docker/install.py && rm -r /tmp/source && mkdir -p /opt/ml && omni-sm-serve doctor

EXPOSE 8080
# Exec form, so that SageMaker's SIGTERM reaches the server.
ENTRYPOINT ["omni-sm-serve"]
CMD ["serve"]
