"""Names the metrics that a container prints for CloudWatch, and that scaling and the dashboard read."""

NAMESPACE = "omni-sm-serve"
# There is no other dimension, as users pay for each series. So an endpoint has one series for each metric.
DIMENSION = "EndpointName"
# The setting that gives the dimension its value. SageMaker does not tell a container its endpoint's name.
ENDPOINT_SETTING = "OMNI_SM_ENDPOINT_NAME"

# An instance's requests, sockets and jobs, waiting or running. Its Average is thus the load on each instance.
OPEN_WORK = "OpenWork"
# The video jobs among those. It is printed only while there is one.
OPEN_JOBS = "OpenJobs"
# Each request, socket and job gives a 1 if it failed through no fault of the caller's, and otherwise a 0.
ERRORS = "Errors"
# These are in milliseconds, with a value for each request, so that percentiles can be drawn.
QUEUE_WAIT = "QueueWait"
LATENCY = "Latency"
FIRST_AUDIO = "FirstAudio"
