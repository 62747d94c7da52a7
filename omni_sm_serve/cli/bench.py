from omni_sm_serve.cli import _suite_options as options


def bench(
    file: options.File,
    url: options.Url = None,
    endpoint: options.EndpointName = None,
    models: options.ModelsFolder = None,
    only: options.Only = None,
    list_only: options.ListOnly = False,
    as_json: options.AsJson = False,
    region: options.Region = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
) -> None:
    """Run each benchmark entry of a suite, and compare what is measured with the entry's thresholds.

    Exits with 0 if all entries passed, 1 if any failed, and 3 if none failed but some were skipped.
    """
    options.require_extra()
    from omni_sm_serve.suite.bench import run_bench
    from omni_sm_serve.suite.entries import BenchEntry

    options.Options(file, url, endpoint, models, only, list_only, as_json, region, timeout).execute(
        BenchEntry, run_bench
    )
